-- Keys of each type that can bound a MERGE or order a chunk are updated, moved and deleted.
-- @before
SET SESSION cte_max_recursion_depth = 5000;
CREATE TABLE wide (u BIGINT UNSIGNED, d DATE, wall DATETIME(6), ts TIMESTAMP(3), b VARBINARY(8), `a.b` VARCHAR(20), v INT,
  PRIMARY KEY (u DESC, d, wall, ts, b, `a.b`));
INSERT INTO wide WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 1200)
  SELECT 18446744073709551615 - n DIV 7, DATE '1000-01-01' + INTERVAL n * 7 YEAR, TIMESTAMP '1500-01-01 00:00:00.000999' + INTERVAL n DAY,
    TIMESTAMP '2024-11-03 01:00:00.001' + INTERVAL n MINUTE, UNHEX(LEFT(SHA2(n, 256), 6)), CONCAT('${env:HOME}''', n), n FROM s;
CREATE TABLE `far/apart %*` (`tick``mark` BIGINT PRIMARY KEY, v INT);
INSERT INTO `far/apart %*` SELECT (v - 600) * 15000000000000000, v FROM wide;
CREATE TABLE `库存 表` (price DECIMAL(30,10), ratio FLOAT, took TIME(2), v INT, PRIMARY KEY (price, ratio, took));
INSERT INTO `库存 表` SELECT v DIV 4 / 3 - 50, v MOD 2 / 10, SEC_TO_TIME(v * 1000.25 - 500000), v FROM wide;
-- @after
UPDATE wide SET v = -v WHERE v IN (1, 501, 1200);
UPDATE wide SET wall = wall + INTERVAL 1 MICROSECOND WHERE v = 7;
DELETE FROM wide WHERE v = 500;
UPDATE `far/apart %*` SET `tick``mark` = -9223372036854775808 WHERE v = 3;
UPDATE `far/apart %*` SET v = 0 WHERE v > 1190;
UPDATE `库存 表` SET ratio = 0.7, v = 0 WHERE v MOD 100 = 1;
DELETE FROM `库存 表` WHERE v MOD 100 = 2;
