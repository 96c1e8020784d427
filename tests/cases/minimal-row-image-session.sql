-- One session logs only some columns of each row, so an absent column looks like NULL.
-- @stops only some columns
-- @before
CREATE TABLE posts (id INT PRIMARY KEY, title VARCHAR(10), views INT DEFAULT 9, body TEXT);
INSERT INTO posts VALUES (1, 'one', 1, 'first'), (2, 'two', 2, 'second'), (3, 'three', 3, 'third');
-- @after
SET SESSION binlog_row_image = 'MINIMAL';
UPDATE posts SET views = 10 WHERE id = 1;
INSERT INTO posts (id, title) VALUES (4, 'four');
DELETE FROM posts WHERE id = 3;
SET SESSION binlog_row_image = 'NOBLOB';
UPDATE posts SET views = 20 WHERE id = 2;
SET SESSION binlog_row_image = DEFAULT;
