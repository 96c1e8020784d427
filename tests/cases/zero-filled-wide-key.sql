-- A key of over 38 digits lands as text with the zeros that MySQL prints, which the binlog does not hold.
-- @before
CREATE TABLE serials (n DECIMAL(45,0) ZEROFILL PRIMARY KEY, v INT);
INSERT INTO serials VALUES (5, 0), (6, 0);
-- @after
UPDATE serials SET v = 1 WHERE n = 5;
DELETE FROM serials WHERE n = 6;
