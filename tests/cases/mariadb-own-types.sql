-- UUID and INET columns, and a unique index that is too long for a tree and so adds a hidden column.
-- @needs mariadb
-- @before
CREATE TABLE hosts (id UUID PRIMARY KEY, v4 INET4, v6 INET6, about TEXT, UNIQUE (about));
CREATE SEQUENCE numbers NOCACHE;
INSERT INTO hosts VALUES ('123e4567-e89b-12d3-a456-426614174000', '10.0.0.0', '::ffff:1.2.3.4', 'a');
-- @after
INSERT INTO hosts VALUES ('123e4567-e89b-42d3-a456-426614170000', '0.0.0.0', '1:0:2:3:4:5:6:7', NEXTVAL(numbers));
UPDATE hosts SET about = 'b' WHERE about = 'a';
