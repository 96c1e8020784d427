-- An ALTER rounds the stored values of a column, and the binlog carries no row event for them.
-- @stops ALTER TABLE
-- @before
CREATE TABLE fees (id INT PRIMARY KEY, amount DOUBLE);
INSERT INTO fees VALUES (1, 1.26), (2, 2.5), (3, 3.5), (4, -0.5);
-- @after
INSERT INTO fees VALUES (5, 4.5);
ALTER TABLE fees MODIFY amount INT;
INSERT INTO fees VALUES (6, 9);
