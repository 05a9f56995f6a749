-- Read by orders.rs. Each query is one line, and its answer is one sequence of rows.

-- [rows]
-- Every column is sorted but v, which is scattered, and w, which ascends within each g.
-- ts crosses the end of a month, and tz the night when clocks go back.
SELECT value - 12 AS id, CAST(value / 4 AS INT) AS g, value % 4 AS w, value * 7 % 24 AS v,
  30 - value * 3 AS down, (value - 11.5) * 0.7 AS f, value * 0.9 + 1.1 AS p,
  CAST((value - 12) * 1.25 AS DECIMAL(8, 2)) AS dec, value > 9 AS b, 7 AS one,
  CASE WHEN value < 20 THEN value - 9 END AS n, CASE WHEN value > 3 THEN value / 2 - 5 END AS m,
  to_timestamp(1730160000 + value * 25200) AS ts,
  arrow_cast(1729987200 + (value - 6) * 1200, 'Timestamp(Second, Some("Europe/Paris"))') AS tz,
  CAST(CAST(19745 + value AS INT) AS DATE) AS day,
  concat(value / 3 + 1, repeat('0', value % 3)) AS s
FROM range(24)

-- [shapes]
-- Each is run with each expression for $e.
SELECT $e AS x FROM t ORDER BY x
SELECT $e AS x FROM t ORDER BY x DESC LIMIT 3
SELECT id FROM t ORDER BY $e NULLS FIRST, id LIMIT 9
SELECT id, count(*) OVER (PARTITION BY $e), rank() OVER (ORDER BY $e DESC NULLS LAST ROWS UNBOUNDED PRECEDING) FROM t ORDER BY v

-- [expressions]
-- Every built-in that DataFusion takes for monotonic, and its neighbours; casts; operators.
abs(f)
acosh(p)
asinh(f)
atan(f)
cbrt(f)
ceil(f)
cos(f)
cosh(f)
degrees(f)
exp(f)
floor(f)
radians(f)
round(f)
signum(f)
sin(f)
sinh(f)
tan(f)
tanh(f)
trunc(f)
acos(f / 10)
asin(f / 10)
atanh(f / 10)
atan2(f, p)
atan2(p, f)
ln(p)
log2(p)
log10(p)
sqrt(p)
log(p)
log(0.5, p)
log(p, 2)
log(p, p + 9)
abs(id)
abs(down)
signum(n)
round(p * 37, CAST(-g AS INT))
round(f, -1)
trunc(p * 37, -g)
floor(dec)
pi() * f
date_trunc('day', ts)
date_trunc('hour', tz)
date_trunc('month', day)
date_bin(INTERVAL '10 hours', ts)
date_bin(INTERVAL '1 day', tz)
date_bin(INTERVAL '1 month', ts, TIMESTAMP '2024-01-31')
date_part('hour', ts)
to_local_time(tz)
from_unixtime(id)
concat(s, 'x')
concat(g, id)
concat(id)
s || '5'
coalesce(n, 0)
nullif(g, 2)
CAST(ts AS TIME)
CAST(ts AS DATE)
CAST(ts AS BIGINT)
CAST(ts AS TEXT)
CAST(tz AS TIME)
CAST(tz AS TEXT)
CAST(tz AS DATE)
CAST(day AS TIMESTAMP)
CAST(day AS TEXT)
CAST(id AS TEXT)
CAST(id AS BOOLEAN)
CAST(id AS DOUBLE)
CAST(id AS TINYINT)
CAST(g AS BIGINT)
CAST(f AS INT)
CAST(f AS TEXT)
CAST(f AS BOOLEAN)
CAST(dec AS TEXT)
CAST(dec AS INT)
CAST(s AS INT)
CAST(s AS DOUBLE)
CAST(b AS INT)
TRY_CAST(id AS INT UNSIGNED)
TRY_CAST(id * 20 AS TINYINT)
CAST(CAST(ts AS TIME) AS BIGINT)
-id
-n
-m
id + 1
1 - id
id + down
id - g
id + g
id + n
n + m
id - m
id * id
id * -2
id / 3
id % 5
100 / p
f + p
f - p
id + 9223372036854775800
id - 9223372036854775800
id + CAST(NULL AS BIGINT)
ts + INTERVAL '1 month'
ts - INTERVAL '8 months'
tz + INTERVAL '1 day'
day + INTERVAL '1 month'
ts - CAST(day AS TIMESTAMP)
id > 0
id < g
id >= down
n > m
id > -3 AND id < 4
id < -3 OR id > 4
b AND n > 0
NOT b
n IS NULL

-- [queries]
-- Windows, in both directions.
SELECT id, array_agg(id) OVER (ORDER BY id) FROM t ORDER BY id
SELECT id, array_agg(id) OVER (ORDER BY id DESC) FROM t ORDER BY id
SELECT id, array_agg(id) OVER (ORDER BY down) FROM t ORDER BY v
SELECT id, string_agg(s, ',') OVER (ORDER BY id DESC) FROM t ORDER BY v
SELECT id, array_agg(v) OVER (PARTITION BY g ORDER BY w DESC) FROM t ORDER BY g, w
SELECT id, sum(v) OVER (PARTITION BY g ORDER BY w) FROM t ORDER BY g, w LIMIT 7
SELECT id, sum(v) OVER (ORDER BY id DESC ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING) FROM t ORDER BY id
SELECT id, sum(v) OVER (ORDER BY n DESC RANGE BETWEEN 3 PRECEDING AND CURRENT ROW) FROM t ORDER BY id
SELECT id, sum(v) OVER (ORDER BY m NULLS FIRST GROUPS 1 PRECEDING) FROM t ORDER BY id
SELECT id, lag(v) OVER (ORDER BY id DESC), lead(n, 2) IGNORE NULLS OVER (ORDER BY id DESC) FROM t ORDER BY id
SELECT id, first_value(n) OVER (ORDER BY id DESC), nth_value(v, 2) OVER (ORDER BY id DESC) FROM t ORDER BY id
SELECT id, row_number() OVER (ORDER BY id DESC), ntile(5) OVER (ORDER BY id) FROM t ORDER BY id DESC
SELECT id, cume_dist() OVER (ORDER BY g DESC), dense_rank() OVER (PARTITION BY b ORDER BY g) FROM t ORDER BY id
SELECT id, r FROM (SELECT id, row_number() OVER (PARTITION BY g ORDER BY w DESC) AS r FROM t) WHERE r <= 2 ORDER BY id
SELECT id, sum(v) OVER (ORDER BY id) FROM t ORDER BY id LIMIT 4
-- Aggregates, ordered and not.
SELECT array_agg(id ORDER BY id DESC) FROM t
SELECT array_agg(id ORDER BY id), array_agg(v ORDER BY id DESC) FROM t
SELECT string_agg(s, ',' ORDER BY id DESC) FROM t
SELECT b, string_agg(s, ',' ORDER BY v), string_agg(s, ',' ORDER BY v DESC) FROM t GROUP BY b ORDER BY b
SELECT id FROM t ORDER BY sqrt(p) NULLS FIRST
SELECT array_agg(id ORDER BY CAST(ts AS TIME), id) FROM t
SELECT first_value(id ORDER BY CAST(id AS TEXT)), last_value(id ORDER BY CAST(s AS INT)) FROM t
SELECT first_value(v ORDER BY id DESC), last_value(v ORDER BY id), nth_value(v, 3 ORDER BY id DESC) FROM t
SELECT g, array_agg(v ORDER BY w DESC), first_value(v ORDER BY down) FROM t GROUP BY g ORDER BY g
SELECT percentile_cont(0.25) WITHIN GROUP (ORDER BY id DESC) FROM t
SELECT CAST(ts AS TIME) AS x, count(*) FROM t GROUP BY x ORDER BY x
SELECT CAST(id AS BOOLEAN) AS x, count(*) FROM t GROUP BY x ORDER BY x
SELECT g, max(v) FROM t GROUP BY g ORDER BY g DESC LIMIT 2
SELECT DISTINCT id > -3 AND id < 4 AS x FROM t ORDER BY x
SELECT DISTINCT ON (g) g, v FROM t ORDER BY g, w
SELECT DISTINCT ON (g) g, v FROM t ORDER BY g, id DESC
SELECT DISTINCT ON (b) b, id FROM t ORDER BY b DESC, CAST(id AS TEXT)
-- Grouping sets.
SELECT id, count(*) FROM t GROUP BY ROLLUP (id) ORDER BY id
SELECT g, w, sum(v) FROM t GROUP BY ROLLUP (g, w) ORDER BY g, w
SELECT g, b, count(*) FROM t GROUP BY CUBE (g, b) ORDER BY g NULLS FIRST, b
SELECT one, g, count(*) FROM t GROUP BY GROUPING SETS ((one), (g), ()) ORDER BY one, g
-- Set operations.
SELECT id FROM t UNION ALL SELECT g FROM t ORDER BY 1
SELECT id FROM t UNION SELECT down FROM t ORDER BY 1
SELECT id, 1 FROM t UNION ALL SELECT n, 2 FROM t ORDER BY 1, 2 LIMIT 5
SELECT id, 1 FROM t UNION ALL SELECT id, 1 FROM t ORDER BY 1 LIMIT 5
SELECT CAST(id AS TEXT) FROM t UNION ALL SELECT s FROM t ORDER BY 1
SELECT id FROM t INTERSECT SELECT n FROM t ORDER BY 1
SELECT id FROM t EXCEPT SELECT down FROM t ORDER BY 1 DESC
-- Joins.
SELECT a.id, c.id FROM t a JOIN t c ON CAST(a.id AS TEXT) = c.s ORDER BY 1, 2
SELECT a.id, c.id FROM t a JOIN t c ON CAST(a.tz AS TIME) = CAST(c.tz AS TIME) ORDER BY 1, 2
SELECT a.id, c.id FROM t a FULL JOIN t c ON a.n = c.m ORDER BY 1, 2
SELECT c.id FROM t a JOIN t c ON a.v = c.g ORDER BY c.id
SELECT c.id FROM t a LEFT JOIN t c ON a.v = c.id ORDER BY c.id
SELECT c.id FROM t a RIGHT JOIN t c ON a.down = c.id ORDER BY c.id LIMIT 9
-- Copies of a sorted column.
SELECT id AS a, id AS c, v FROM t ORDER BY c, a LIMIT 5
SELECT g, w, g AS c FROM t ORDER BY c, w
-- Orders that the rows are not in.
SELECT n FROM t ORDER BY n NULLS FIRST
SELECT m FROM t ORDER BY m LIMIT 5
SELECT g, w FROM t ORDER BY g, w DESC
SELECT g, v FROM t ORDER BY g, v
SELECT b, w FROM t ORDER BY b, w
SELECT one, w FROM t ORDER BY one, w
-- An order that the query makes must not spread to a column that is computed below the sort.
SELECT x, r FROM (SELECT x, row_number() OVER (ORDER BY id) AS r FROM (SELECT id, CAST(id AS TEXT) AS x FROM t)) ORDER BY x
SELECT x, r FROM (SELECT x, row_number() OVER (ORDER BY id NULLS FIRST) AS r FROM (SELECT id, CAST(id AS TEXT) AS x FROM t)) ORDER BY x NULLS FIRST
SELECT x FROM (SELECT ts, CAST(ts AS TIME) AS x FROM t ORDER BY ts LIMIT 20) ORDER BY x
SELECT x, count(*) FROM (SELECT id, CAST(id AS BOOLEAN) AS x FROM t ORDER BY id LIMIT 20) GROUP BY x ORDER BY x
SELECT v FROM (SELECT id, v FROM t ORDER BY id LIMIT 20) ORDER BY v
SELECT x FROM (SELECT g, CAST(id AS TEXT) AS x FROM t ORDER BY g LIMIT 20) ORDER BY x
-- Bounds, which DataFusion casts and narrows.
SELECT min(x), max(x) FROM (SELECT CAST(s AS INT) AS x FROM t)
SELECT min(x), max(x) FROM (SELECT CAST(ts AS TIME) AS x FROM t)
SELECT min(x), max(x), min(y), max(z) FROM (SELECT CAST(b AS TEXT) AS x, CAST(day AS TEXT) AS y, CAST(one AS TEXT) AS z FROM t)
SELECT x FROM (SELECT CAST(s AS BIGINT) AS x FROM t WHERE s < '21' ORDER BY v LIMIT 99) WHERE x >= 20 ORDER BY x
SELECT x FROM (SELECT CAST(s AS BIGINT) AS x, row_number() OVER (ORDER BY v) AS r FROM t) WHERE x > 1 AND r > 0 ORDER BY x
SELECT w FROM (SELECT w FROM t ORDER BY v LIMIT 99) WHERE w / 2 <= 0 ORDER BY w

-- [wrong in DataFusion]
-- Queries with one of these parts go wrong on any table of several partitions, in memory too.
-- They are checked only after install_lance, which corrects them.
array_agg(id ORDER BY id), array_agg(v ORDER BY id DESC)
string_agg(s, ',' ORDER BY v), string_agg(s, ',' ORDER BY v DESC)
ORDER BY acos(f / 10) NULLS FIRST
ORDER BY asin(f / 10) NULLS FIRST
ORDER BY atanh(f / 10) NULLS FIRST
ORDER BY acosh(p) NULLS FIRST
ORDER BY ln(p) NULLS FIRST
ORDER BY log2(p) NULLS FIRST
ORDER BY log10(p) NULLS FIRST
ORDER BY sqrt(p) NULLS FIRST

-- [no sort]
SELECT * FROM t ORDER BY id
SELECT v FROM t ORDER BY id NULLS FIRST
SELECT id AS a, v FROM t WHERE v % 3 > 0 ORDER BY a LIMIT 5 OFFSET 2
SELECT down FROM t ORDER BY down DESC LIMIT 3
SELECT n FROM t ORDER BY n
SELECT m FROM t ORDER BY m NULLS FIRST LIMIT 6
SELECT one, b, g, ts FROM t ORDER BY one DESC, b, g, ts
SELECT s FROM t ORDER BY s
SELECT id FROM t UNION ALL SELECT n FROM t ORDER BY 1
SELECT id, array_agg(v) OVER (ORDER BY id) FROM t ORDER BY id

-- [no sort if declared]
SELECT g, w FROM t ORDER BY g, w
SELECT g, w FROM t ORDER BY g NULLS FIRST, w NULLS FIRST LIMIT 9
SELECT one, g, w, id FROM t ORDER BY one, g, w, id

-- [no sort after install]
SELECT id FROM t UNION ALL SELECT n FROM t ORDER BY 1 LIMIT 7
SELECT id, CAST(id AS TEXT) AS x, v * 2 FROM t ORDER BY id NULLS LAST LIMIT 20
SELECT id FROM t WHERE random() < 2 ORDER BY id
