-- Columns in one table use latin1, Cyrillic, Chinese, Japanese and two- and four-byte Unicode character sets.
-- @stops character set gbk
-- @before
CREATE TABLE labels (id INT PRIMARY KEY, l1 VARCHAR(20) CHARSET latin1, cyr TEXT CHARSET cp1251, zh VARCHAR(20) CHARSET gbk,
  ja VARCHAR(20) CHARSET ujis, u2 CHAR(8) CHARSET ucs2, u16 VARCHAR(20) CHARSET utf16, u32 VARCHAR(20) CHARSET utf32);
INSERT INTO labels VALUES
  (1, 'crème €5', 'склад', '仓库', 'そうこ', 'añb', 'box 📦', 'box 📦'),
  (2, 'plain', 'plain', 'plain', 'plain', 'plain', 'plain', 'plain');
CREATE TABLE raw_latin1 (id INT PRIMARY KEY, v VARCHAR(20) CHARSET latin1);
INSERT INTO raw_latin1 VALUES (1, _latin1 X'818D8F909D'), (2, _latin1 X'E2809D');
-- @after
INSERT INTO labels SELECT id + 100, l1, cyr, zh, ja, u2, u16, u32 FROM labels;
INSERT INTO raw_latin1 SELECT id + 100, v FROM raw_latin1;
