-- A shadow table is altered, filled and renamed over the original, as gh-ost and pt-online-schema-change do.
-- @stops RENAME TABLE
-- @before
CREATE TABLE accounts (id INT PRIMARY KEY, name VARCHAR(10), legacy INT);
INSERT INTO accounts VALUES (1, 'one', 1), (2, 'two', 2), (3, 'three', 3);
-- @after
CREATE /* shadow */ TABLE _accounts_gho LIKE accounts;
ALTER /* shadow */ TABLE _accounts_gho ADD COLUMN region CHAR(2) NOT NULL DEFAULT 'eu' AFTER id, DROP COLUMN legacy;
INSERT IGNORE INTO _accounts_gho (id, name) SELECT id, name FROM accounts;
UPDATE accounts SET name = 'second' WHERE id = 2;
REPLACE INTO _accounts_gho (id, name) VALUES (2, 'second');
DELETE FROM accounts WHERE id = 3;
DELETE FROM _accounts_gho WHERE id = 3;
RENAME /* shadow */ TABLE accounts TO _accounts_del, _accounts_gho TO accounts;
INSERT INTO accounts VALUES (4, 'us', 'four');
DROP TABLE _accounts_del;
