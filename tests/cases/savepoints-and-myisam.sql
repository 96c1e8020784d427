-- A savepoint is rolled back to, and a statement on a MyISAM table fails after it has changed rows.
-- @before
CREATE TABLE safe (id INT PRIMARY KEY);
CREATE TABLE plain (id INT PRIMARY KEY) ENGINE = MyISAM;
CREATE PROCEDURE fail() BEGIN DECLARE CONTINUE HANDLER FOR 1062 DO 0; INSERT INTO plain VALUES (2), (1), (3); END;
INSERT INTO plain VALUES (1);
-- @after
CALL fail();
BEGIN;
INSERT INTO safe VALUES (1);
SAVEPOINT one;
INSERT INTO safe VALUES (2);
ROLLBACK TO one;
COMMIT;
