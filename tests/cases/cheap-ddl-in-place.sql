-- Columns are added, renamed, widened and dropped, one statement at a time, between row changes.
-- @stops ALTER TABLE
-- @before
CREATE TABLE books (id INT PRIMARY KEY, title VARCHAR(10), pages INT, price DECIMAL(6,2), shelf CHAR(2));
INSERT INTO books VALUES (1, 'one', 10, 1.50, 'a1'), (2, 'two', 20, 2.50, 'b2');
-- @after
ALTER TABLE books ADD COLUMN isbn VARCHAR(13);
UPDATE books SET isbn = '9780000000002' WHERE id = 2;
ALTER TABLE books RENAME COLUMN title TO name;
INSERT INTO books VALUES (3, 'three', 30, 3.50, 'c3', NULL);
ALTER TABLE books MODIFY pages BIGINT;
ALTER TABLE books MODIFY price DECIMAL(12,2);
INSERT INTO books VALUES (4, 'four', 5000000000, 1234567890.12, 'd4', NULL);
ALTER TABLE books DROP COLUMN shelf;
DELETE FROM books WHERE id = 3;
