-- Columns are renamed, swapped, moved, dropped and added back under an old name between row changes.
-- @stops ALTER TABLE
-- @before
CREATE TABLE parts (id INT PRIMARY KEY, lo INT, hi INT, memo VARCHAR(10), old_code VARCHAR(10));
INSERT INTO parts VALUES (1, 10, 100, 'm1', 'c1'), (2, 20, 200, 'm2', 'c2');
-- @after
INSERT INTO parts VALUES (3, 30, 300, 'm3', 'c3');
ALTER TABLE parts ADD COLUMN extra INT AFTER remark, CHANGE memo remark VARCHAR(10);
INSERT INTO parts VALUES (4, 40, 400, 'm4', 4, 'c4');
ALTER TABLE parts RENAME COLUMN lo TO hi, RENAME COLUMN hi TO lo;
ALTER TABLE parts MODIFY lo INT FIRST;
ALTER TABLE parts DROP COLUMN old_code;
UPDATE parts SET hi = 21 WHERE id = 2;
ALTER TABLE parts ADD COLUMN old_code VARCHAR(10);
INSERT INTO parts (id, lo, hi, remark, old_code) VALUES (5, 500, 50, 'm5', 'new');
