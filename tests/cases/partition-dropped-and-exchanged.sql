-- Partitions are dropped, truncated and exchanged, which removes and moves rows without row events.
-- @stops ALTER TABLE
-- @before
CREATE TABLE metrics (yr INT, id INT, v INT, PRIMARY KEY (yr, id)) PARTITION BY RANGE (yr) (
  PARTITION p21 VALUES LESS THAN (2022), PARTITION p22 VALUES LESS THAN (2023),
  PARTITION p23 VALUES LESS THAN (2024), PARTITION p24 VALUES LESS THAN (2025));
INSERT INTO metrics VALUES (2021, 1, 1), (2022, 2, 2), (2023, 3, 3), (2024, 4, 4), (2023, 5, 5);
CREATE TABLE incoming (yr INT, id INT, v INT, PRIMARY KEY (yr, id));
INSERT INTO incoming VALUES (2023, 30, 30);
-- @after
UPDATE metrics SET yr = 2024 WHERE id = 5;
ALTER TABLE metrics DROP PARTITION p21;
ALTER TABLE metrics TRUNCATE PARTITION p22;
ALTER TABLE metrics EXCHANGE PARTITION p23 WITH TABLE incoming;
INSERT INTO metrics VALUES (2022, 6, 6);
