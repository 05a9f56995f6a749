-- `./dev demo` runs this in an empty folder.

-- A year of made-up sensor readings, one a minute, stored month by month.
CREATE TABLE readings PARTITIONED BY (month) AS
SELECT at, date_part('month', at) AS month, 'sensor ' || (minute % 7) AS sensor,
       round(10 - 12 * cos(minute / 83650.0) + minute % 7, 1) AS celsius
FROM (SELECT value AS minute, to_timestamp_seconds(1735689600 + 60 * value) AS at FROM range(525600))
ORDER BY at;

SELECT sensor, count(*) AS readings, round(avg(celsius), 1) AS celsius
FROM readings WHERE month = 7 GROUP BY sensor ORDER BY sensor;

-- Every write records minimums and maximums, so a filter on any column can skip data.
-- The scan below keeps one fragment of twelve, and reads one zone of that.
EXPLAIN ANALYZE SELECT celsius FROM readings WHERE at = '2025-07-14 12:00:00';
