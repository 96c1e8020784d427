-- New columns give existing rows a default, or an implicit zero value, without any row event.
-- @stops ALTER TABLE
-- @before
CREATE TABLE plans (id INT PRIMARY KEY, name VARCHAR(10));
INSERT INTO plans VALUES (1, 'untouched'), (2, 'edited');
-- @after
INSERT INTO plans VALUES (3, 'early');
ALTER TABLE plans ADD COLUMN quota INT NOT NULL DEFAULT 25, ADD COLUMN tier VARCHAR(10) DEFAULT 'basic' AFTER id;
ALTER TABLE plans ADD COLUMN used INT NOT NULL, ADD COLUMN remark TEXT;
ALTER TABLE plans ALTER COLUMN quota SET DEFAULT 50;
INSERT INTO plans (id, name, used) VALUES (4, 'late', 1);
UPDATE plans SET tier = NULL WHERE id = 2;
