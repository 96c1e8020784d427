-- XA transactions are decided by the session that prepared them, with no other work between.
-- @before
CREATE TABLE transfers (id INT PRIMARY KEY, state VARCHAR(10));
INSERT INTO transfers VALUES (1, 'start'), (2, 'start');
-- @after
XA START 'case-undo';
INSERT INTO transfers VALUES (3, 'undone');
DELETE FROM transfers WHERE id = 1;
XA END 'case-undo';
XA PREPARE 'case-undo';
XA ROLLBACK 'case-undo';
XA START X'FF01', 'branch', 7;
UPDATE transfers SET state = 'kept' WHERE id = 2;
XA END X'FF01', 'branch', 7;
XA PREPARE X'FF01', 'branch', 7;
XA COMMIT X'FF01', 'branch', 7;
XA START 'case-quick';
INSERT INTO transfers VALUES (5, 'kept');
XA END 'case-quick';
XA COMMIT 'case-quick' ONE PHASE;
