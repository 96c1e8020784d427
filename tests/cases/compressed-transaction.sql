-- One session turns on binlog transaction compression although the server default is off.
-- @needs mysql
-- @before
CREATE TABLE pages (id INT PRIMARY KEY, body TEXT);
INSERT INTO pages VALUES (1, REPEAT('a', 2000)), (2, REPEAT('b', 2000));
-- @after
SET SESSION binlog_transaction_compression = ON;
BEGIN;
INSERT INTO pages VALUES (3, REPEAT('c', 2000));
UPDATE pages SET body = REPEAT('d', 2000) WHERE id = 1;
DELETE FROM pages WHERE id = 2;
COMMIT;
SET SESSION binlog_transaction_compression = DEFAULT;
INSERT INTO pages VALUES (4, 'plain');
