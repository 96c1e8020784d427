-- VECTOR columns, among text columns whose character sets are listed with theirs.
-- @needs vectors
-- @before
CREATE TABLE points (id INT PRIMARY KEY, a TEXT CHARSET latin1, v VECTOR(3), b VARCHAR(5));
CREATE TABLE loose (v VECTOR(2));
INSERT INTO points VALUES (1, 'é', TO_VECTOR('[1.5, -0.0, 3e38]'), 'é'), (2, NULL, NULL, NULL);
INSERT INTO loose VALUES (TO_VECTOR('[1, 2]')), (TO_VECTOR('[1, 2]')), (NULL);
-- @after
INSERT INTO points VALUES (3, 'é', TO_VECTOR('[0.1]'), 'é');
UPDATE points SET v = TO_VECTOR('[1, 2]') WHERE id = 2;
DELETE FROM loose LIMIT 1;
