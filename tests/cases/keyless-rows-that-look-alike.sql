-- With no key, rows differ only by case, by the sign of zero or by NULL, and one table starts empty.
-- @before
CREATE TABLE events (name VARCHAR(9), x DOUBLE, at DATETIME, raw BLOB, j JSON);
CREATE TABLE later (n INT);
INSERT INTO events VALUES ('a', 0e0, NULL, NULL, NULL), ('a', -0e0, NULL, NULL, NULL), ('A', 0e0, NULL, NULL, NULL),
  ('b', 1, '2020-01-01', X'00', '{"a": 1}'), ('b', 1, '2020-01-01', X'00', '{"a": 1}'), (NULL, NULL, NULL, NULL, NULL);
-- @after
INSERT INTO events SELECT * FROM events;
DELETE FROM events WHERE BINARY name = 'a' LIMIT 1;
DELETE FROM events WHERE name IS NULL;
UPDATE events SET x = 2 WHERE name = 'b' LIMIT 3;
INSERT INTO later VALUES (1), (1), (2);
DELETE FROM later LIMIT 1;
