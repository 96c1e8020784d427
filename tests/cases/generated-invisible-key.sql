-- The server adds a key of its own, and a functional index adds a hidden column.
-- @needs mysql
-- @before
SET SESSION sql_generate_invisible_primary_key = ON;
CREATE TABLE notes (body VARCHAR(9), KEY ((UPPER(body))));
INSERT INTO notes VALUES ('a'), ('a'), ('b');
-- @after
DELETE FROM notes WHERE body = 'a' LIMIT 1;
INSERT INTO notes VALUES ('b');
