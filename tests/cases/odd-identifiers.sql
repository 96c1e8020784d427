-- Table and column names contain keywords, spaces, dots, quotes, percent signs and letters outside ASCII.
-- @stops column mapping
-- @before
CREATE TABLE `order-lines.v2` (`key` INT PRIMARY KEY, `unit price (€)` INT, `a.b` INT, `tick``mark` INT, `100%s` INT, `x,y={z}` INT, `MixedCase` INT, `_op` INT);
INSERT INTO `order-lines.v2` VALUES (1, 2, 3, 4, 5, 6, 7, 8), (2, 0, 0, 0, 0, 0, 0, 0);
CREATE TABLE `库存 表` (`编号` INT PRIMARY KEY, `select` VARCHAR(10));
INSERT INTO `库存 表` VALUES (1, 'one');
-- @after
INSERT INTO `order-lines.v2` VALUES (101, 2, 3, 4, 5, 6, 7, 8);
UPDATE `order-lines.v2` SET `a.b` = 9, `tick``mark` = 10 WHERE `key` = 2;
INSERT INTO `库存 表` VALUES (101, 'one');
