-- Generated columns, stored and virtual, and a column that SELECT * leaves out.
-- @before
CREATE TABLE items (id INT PRIMARY KEY, price INT, hidden VARCHAR(9) INVISIBLE DEFAULT 'h',
  doubled INT AS (price * 2) VIRTUAL, label VARCHAR(20) AS (CONCAT('n', id)) STORED);
CREATE TABLE loose (price INT, doubled INT AS (price * 2) VIRTUAL);
INSERT INTO items (id, price) VALUES (1, 5), (2, 6);
INSERT INTO loose (price) VALUES (1), (1), (2);
-- @after
INSERT INTO items (id, price, hidden) VALUES (3, 7, 'x');
UPDATE items SET hidden = 'y' WHERE id = 1;
UPDATE items SET price = 9 WHERE id = 2;
UPDATE loose SET price = 3 WHERE price = 1 LIMIT 1;
DELETE FROM loose WHERE price = 2;
