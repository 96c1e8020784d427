-- Cascades move keys through two levels, run down a tree, reach a table with no key, and match text by its collation.
-- MySQL 9.6, which does cascades outside InnoDB, refuses the first move of a key.
-- @needs silent-cascades
-- @before
CREATE TABLE shops (code VARCHAR(9) PRIMARY KEY) COLLATE utf8mb4_general_ci;
CREATE TABLE shelves (shop VARCHAR(9), n INT, PRIMARY KEY (shop, n),
  FOREIGN KEY (shop) REFERENCES shops (CODE) ON DELETE CASCADE ON UPDATE CASCADE) COLLATE utf8mb4_general_ci;
CREATE TABLE goods (`the shop` VARCHAR(9), shelf INT, price DECIMAL(5,2), seen TIMESTAMP NULL,
  FOREIGN KEY (`the shop`, shelf) REFERENCES shelves (shop, n) ON DELETE SET NULL ON UPDATE CASCADE) COLLATE utf8mb4_general_ci;
CREATE TABLE tree (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES tree (id) ON DELETE CASCADE);
INSERT INTO shops VALUES ('a'), ('b'), ('c'), ('unchecked');
INSERT INTO shelves VALUES ('a', 1), ('A ', 2), ('b', 1), ('c', 1), ('unchecked', 1);
INSERT INTO goods VALUES ('a', 1, 1.5, '2020-01-01'), ('a', 1, 1.5, '2020-01-01'), ('A', 2, 2, NULL), ('b', 1, 3, NULL), ('c', 1, 4, NULL);
INSERT INTO tree VALUES (1, NULL), (2, 1), (3, 2), (4, 3), (5, NULL), (6, 5);
-- @after
INSERT INTO goods VALUES ('B', 1, 6, NULL);
UPDATE shelves SET n = 7 WHERE shop = 'b';
DELETE FROM goods WHERE BINARY `the shop` = 'B';
UPDATE shops SET code = 'z' WHERE code = 'a';
UPDATE shops SET code = 'a' WHERE code = 'b';
DELETE FROM goods WHERE price = 1.5 LIMIT 1;
INSERT INTO shelves VALUES ('c', 2);
INSERT INTO goods VALUES ('c', 2, 5, NULL);
REPLACE INTO shops VALUES ('c');
INSERT INTO shelves VALUES ('c', 2);
INSERT INTO tree VALUES (7, 4);
UPDATE tree SET up = 5 WHERE id = 4;
INSERT INTO tree VALUES (8, 3);
DELETE FROM tree WHERE id = 1;
SET SESSION foreign_key_checks = OFF;
DELETE FROM shops WHERE code = 'unchecked';
