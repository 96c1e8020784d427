-- One session logs its writes as SQL text instead of rows.
-- @stops as text, not as rows
-- @before
CREATE TABLE counters (id INT PRIMARY KEY, n INT);
INSERT INTO counters VALUES (1, 1), (2, 2);
-- @after
SET SESSION binlog_format = 'STATEMENT';
/* batch */ UPDATE counters SET n = n * 10;
INSERT INTO counters VALUES (3, 3);
SET SESSION binlog_format = 'ROW';
INSERT INTO counters VALUES (4, 4);
