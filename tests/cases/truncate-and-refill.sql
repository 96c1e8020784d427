-- A table is truncated between writes and some of its old keys come back.
-- @stops TRUNCATE
-- @before
CREATE TABLE staging (id INT AUTO_INCREMENT PRIMARY KEY, v VARCHAR(10));
INSERT INTO staging (v) VALUES ('old'), ('old'), ('old');
CREATE TABLE emptied (id INT PRIMARY KEY);
INSERT INTO emptied VALUES (1), (2);
-- @after
INSERT INTO staging (v) VALUES ('doomed');
TRUNCATE TABLE staging;
INSERT INTO staging (v) VALUES ('new'), ('new');
DELETE FROM staging WHERE id = 2;
/* nightly */ truncate `emptied`;
