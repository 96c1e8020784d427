-- The tables of ../tables.sql for PostgreSQL. Each function gives the same rows for a range of keys every time.
CREATE SCHEMA bench;
CREATE TYPE bench.status AS ENUM ('new', 'paid', 'shipped', 'delivered', 'cancelled');

-- TPC-DS customer: 18 columns, about 3% NULLs in each nullable one.
CREATE TABLE bench.customer (
  c_customer_sk INT NOT NULL, c_customer_id CHAR(16) NOT NULL,
  c_current_cdemo_sk INT, c_current_hdemo_sk INT, c_current_addr_sk INT,
  c_first_shipto_date_sk INT, c_first_sales_date_sk INT,
  c_salutation CHAR(10), c_first_name CHAR(20), c_last_name CHAR(30), c_preferred_cust_flag CHAR(1),
  c_birth_day INT, c_birth_month INT, c_birth_year INT, c_birth_country VARCHAR(20),
  c_login CHAR(13), c_email_address CHAR(50), c_last_review_date_sk INT);
CREATE TABLE bench.orders (
  id BIGINT NOT NULL, customer_id INT NOT NULL, quantity INT NOT NULL, store_id INT,
  amount DECIMAL(12,2) NOT NULL, created_at TIMESTAMP NOT NULL, updated_at TIMESTAMPTZ,
  status bench.status NOT NULL, note VARCHAR(255), attrs JSONB);

-- `h` and `g` are random numbers, and `x` is 32 random hex digits. OFFSET has each computed once for a row.
CREATE FUNCTION bench.dice(low INT, high INT) RETURNS TABLE (n INT, h INT, g BIGINT, x TEXT) STABLE LANGUAGE sql AS $$
  SELECT n, hashint4(n) & 2147483647, hashint4extended(n, 1), md5(n::text)
  FROM (SELECT generate_series(low, high) n) numbers OFFSET 0
$$;

CREATE FUNCTION bench.customer(low INT, high INT) RETURNS SETOF bench.customer STABLE LANGUAGE sql AS $$
  SELECT n, 'AAAAAAAA' || lpad(upper(to_hex(n)), 8, 'A'),
    CASE WHEN g & 31 > 0 THEN 1 + h % 1920800 END, CASE WHEN g >> 3 & 31 > 0 THEN 1 + h % 7200 END,
    CASE WHEN g >> 6 & 31 > 0 THEN 1 + h % 999983 END,
    CASE WHEN g >> 9 & 31 > 0 THEN 2449028 + h % 3650 END, CASE WHEN g >> 12 & 31 > 0 THEN 2448998 + h % 3651 END,
    CASE WHEN g >> 15 & 31 > 0 THEN ('{Mr.,Mrs.,Ms.,Dr.,Miss,Sir}'::char(10)[])[1 + h % 6] END,
    CASE WHEN g >> 18 & 31 > 0
      THEN ('{James,Mary,Robert,Patricia,Zoë,Jennifer,Michael,Li,William,Elizabeth,José}'::char(20)[])[1 + h % 11] END,
    CASE WHEN g >> 21 & 31 > 0
      THEN ('{Smi,John,Willi,Bro,Gar,Mül,Rodri}'::text[])[1 + h % 7] || ('{th,son,ams,ler,guez}'::text[])[1 + h % 5] END,
    CASE WHEN g >> 24 & 31 > 0 THEN ('{Y,N}'::char[])[1 + (h >> 9) % 2] END,
    CASE WHEN g >> 27 & 31 > 0 THEN 1 + h % 29 END, CASE WHEN g >> 30 & 31 > 0 THEN 1 + (h >> 5) % 12 END,
    CASE WHEN g >> 33 & 31 > 0 THEN 1924 + h % 69 END,
    CASE WHEN g >> 36 & 31 > 0 THEN
      ('{CHILE,UNITED STATES,TOGO,NEW ZEALAND,PHILIPPINES,SWITZERLAND,JAPAN,DOMINICAN REPUBLIC}'::text[])[1 + (h >> 3) % 8]
    END,
    CASE WHEN g >> 39 & 31 > 0 THEN left(x, h % 9) END,
    CASE WHEN g >> 42 & 31 > 0 THEN substr(x, 9, 5 + h % 7) || '.' || to_hex(h >> 7) || '@' || substr(x, 21, 3 + h % 10) || '.com' END,
    CASE WHEN g >> 45 & 31 > 0 THEN 2452283 + h % 365 END
  FROM bench.dice(low, high)
$$;

CREATE FUNCTION bench.orders(low INT, high INT) RETURNS SETOF bench.orders STABLE LANGUAGE sql AS $$
  SELECT n, 1 + h % 1000000, 1 + h % 20, CASE WHEN g & 31 > 0 THEN h % 500 END,
    (h % 5000000 - 100000) / 100.0,
    TIMESTAMP '2024-01-01' + (n * 37000000::bigint + h % 1000000) * INTERVAL '1 microsecond',
    CASE WHEN g >> 5 & 31 > 0 THEN to_timestamp(1704067200 + n * 37 + h % 86400) END,
    ('{new,paid,shipped,delivered,cancelled}'::bench.status[])[1 + h % 5],
    CASE WHEN g >> 10 & 31 > 0 THEN 'order note ' || left(x || to_hex(h), h % 40) END,
    CASE WHEN g >> 15 & 31 > 0 THEN jsonb_build_object(
      'channel', ('{web,store,app}'::text[])[1 + h % 3], 'gift', h % 7 = 0, 'ref', h % 100000,
      'tags', jsonb_build_array('a', left(x, 4))) END
  FROM bench.dice(low, high)
$$;
