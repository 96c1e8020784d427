-- A table has identical rows and only a nullable unique index, so no column set names one row.
-- @stops no primary key
-- @before
CREATE TABLE clicks (ref INT NULL UNIQUE, page VARCHAR(10));
INSERT INTO clicks VALUES (NULL, 'home'), (NULL, 'home'), (NULL, 'home'), (1, 'cart');
-- @after
INSERT INTO clicks VALUES (NULL, 'home');
DELETE FROM clicks WHERE ref IS NULL LIMIT 1;
UPDATE clicks SET page = 'help' WHERE ref IS NULL LIMIT 1;
