-- Part of a key is a zero date, which lands as NULL.
-- @before
SET SESSION sql_mode = '';
CREATE TABLE visits (day DATE, id INT, n INT, PRIMARY KEY (day, id));
INSERT INTO visits VALUES ('0000-00-00', 1, 0), ('0000-00-00', 2, 0), ('2020-01-01', 1, 0);
-- @after
SET SESSION sql_mode = '';
UPDATE visits SET n = 1 WHERE id = 1;
UPDATE visits SET day = '2020-01-02' WHERE id = 2;
INSERT INTO visits VALUES ('2020-00-00', 3, 0);
