CREATE DATABASE shop;
USE shop;
SET cte_max_recursion_depth = 1000000;

CREATE TABLE customers (
  id INT PRIMARY KEY AUTO_INCREMENT,
  email VARCHAR(80) NOT NULL,
  country CHAR(2) NOT NULL
);
INSERT INTO customers
WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 20000)
SELECT n, CONCAT('customer', n, '@example.com'), ELT(1 + CRC32(n) % 7 DIV 2 + n % 2, 'DE', 'BR', 'IN', 'JP', 'US') FROM s;

CREATE TABLE orders (
  id BIGINT PRIMARY KEY AUTO_INCREMENT,
  customer_id INT NOT NULL,
  status ENUM('new', 'paid', 'shipped') NOT NULL,
  placed_at DATETIME NOT NULL,
  details JSON
);
INSERT INTO orders
WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 200000)
SELECT n, 1 + CRC32(n) % 20000, 1 + n % 3, NOW() - INTERVAL (200000 - n) MINUTE, JSON_OBJECT('gift', n % 9 = 0) FROM s;

CREATE TABLE order_lines (
  order_id BIGINT,
  line SMALLINT,
  quantity INT NOT NULL,
  price DECIMAL(10, 2) NOT NULL,
  PRIMARY KEY (order_id, line)
);
INSERT INTO order_lines
SELECT id, line, 1 + CRC32(id + line) % 4, 1 + CRC32(id * line) % 9900 / 100
FROM orders JOIN (SELECT 1 AS line UNION ALL SELECT 2) AS two ORDER BY id, line;
