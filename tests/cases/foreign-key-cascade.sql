-- Foreign keys delete and rewrite child rows inside InnoDB, so the binlog shows only the parent change.
-- @stops cascades
-- @before
CREATE TABLE teams (id INT PRIMARY KEY);
CREATE TABLE members (id INT PRIMARY KEY, team INT, FOREIGN KEY (team) REFERENCES teams (id) ON DELETE CASCADE ON UPDATE CASCADE);
CREATE TABLE badges (id INT PRIMARY KEY, holder INT, FOREIGN KEY (holder) REFERENCES members (id) ON DELETE SET NULL);
INSERT INTO teams VALUES (1), (2);
INSERT INTO members VALUES (10, 1), (11, 1), (20, 2);
INSERT INTO badges VALUES (100, 10), (200, 20);
-- @after
DELETE FROM teams WHERE id = 1;
UPDATE teams SET id = 3 WHERE id = 2;
