-- A session logs JSON updates as differences, several per statement, instead of whole documents.
-- @needs mysql
-- @before
CREATE TABLE profiles (id INT PRIMARY KEY, j JSON, other JSON, rev INT);
INSERT INTO profiles VALUES (1, JSON_OBJECT('pad', REPEAT('p', 300), 'a', 'first', 'b', 'second', 'list', JSON_ARRAY(1, 2, 3)), '{"keep": 1}', 0);
INSERT INTO profiles SELECT 2, j, other, rev FROM profiles WHERE id = 1;
INSERT INTO profiles SELECT id + 2, j, other, rev FROM profiles;
-- @after
SET SESSION binlog_row_value_options = 'PARTIAL_JSON';
UPDATE profiles SET j = JSON_REPLACE(j, '$.a', 'one'), rev = 1 WHERE id = 1;
UPDATE profiles SET j = JSON_SET(j, '$.a', 'two', '$.b', 'three', '$.list[1]', 9), rev = 1 WHERE id = 2;
UPDATE profiles SET j = JSON_REMOVE(j, '$.b', '$.list[0]'), rev = 1 WHERE id = 3;
UPDATE profiles SET j = JSON_SET(j, '$.a', 'first'), rev = 1 WHERE id = 4;
SET SESSION binlog_row_value_options = DEFAULT;
