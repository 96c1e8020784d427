-- A NOT NULL unique index, a prefix key, a key in GBK, and an ENUM key with an empty label.
-- @before
CREATE TABLE by_unique (note INT, code VARCHAR(9) NOT NULL, UNIQUE (note), UNIQUE (code));
CREATE TABLE by_prefix (url TEXT, n INT, PRIMARY KEY (url(4)));
CREATE TABLE by_gbk (name VARCHAR(9) CHARSET gbk PRIMARY KEY, n INT);
CREATE TABLE by_enum (e ENUM('', 'a', 'b') PRIMARY KEY, n INT);
CREATE TABLE by_long (body TEXT NOT NULL, n INT, UNIQUE (body(700)));
INSERT INTO by_unique VALUES (NULL, 'a'), (NULL, 'b');
INSERT INTO by_prefix VALUES ('abcd-one', 1), ('abce', 2);
INSERT INTO by_gbk VALUES ('仓', 1), ('库', 2);
INSERT INTO by_enum VALUES ('', 1), ('a', 2);
INSERT INTO by_long VALUES ('a', 1);
-- @after
UPDATE by_unique SET code = 'A' WHERE code = 'a';
UPDATE by_prefix SET url = 'abcd-two' WHERE n = 1;
UPDATE by_gbk SET name = '仓库' WHERE n = 1;
REPLACE INTO by_gbk VALUES ('库', 3);
UPDATE by_enum SET n = 3 WHERE n = 1;
UPDATE by_long SET n = 2;
