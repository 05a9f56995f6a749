"""Seeded random SQL that means the same to DataFusion and to DuckDB.

The tables are small, share their column names and draw on few values, so that duplicates, NULLs,
empty subqueries and clashes of names are common.
"""

import random

TABLES = ["t", "u", "v"]
COLUMNS = {
    "id": "INT NOT NULL",
    "a": "INT",
    "b": "BIGINT",
    "s": "VARCHAR",
    "f": "BOOLEAN",
    "d": "DECIMAL(6, 2)",
    "sec": "TIMESTAMP(0)",
    "ms": "TIMESTAMP(3)",
}
COMPARISONS = ["=", "<>", "<", "<=", ">", ">="]
DISTINCTIONS = ["IS DISTINCT FROM", "IS NOT DISTINCT FROM"]
SET_OPERATIONS = ["UNION", "UNION ALL", "EXCEPT", "EXCEPT ALL", "INTERSECT", "INTERSECT ALL"]


class Generator:
    """A `scope` is the names of the tables whose columns an expression may use."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.aliases = 0
        self.last_id = 0

    def pick(self, *choices):
        """One of the choices. A function is called, so that only the chosen text is made."""
        choice = self.random.choice(choices)
        return choice() if callable(choice) else choice

    def chance(self, probability):
        return self.random.random() < probability

    def several(self, make, most, least=1):
        return ", ".join(make() for _ in range(self.random.randint(least, most)))

    def alias(self):
        self.aliases += 1
        return f"x{self.aliases}"

    # Values

    def number(self):
        return str(self.random.randint(0, 4))

    def text(self):
        return self.pick("'a'", "'ab'", "'b'", "''")

    def decimal(self):
        return self.pick("1.00", "1.24", "1.20", "1.26", "1.30", "-1.24")

    def instant(self, *fractions):
        day = self.pick("2024-01-01", "2024-01-01", "1969-12-31")
        return f"'{day} 07:08:0{self.pick(1, 2)}{self.pick('', *fractions)}'"

    def row(self, nulls):
        self.last_id += 1
        values = [self.number(), self.number(), self.text(), self.pick("true", "false")]
        values += [self.decimal(), self.instant(), self.instant(".5", ".25")]
        values = ["NULL" if self.chance(nulls) else value for value in values]
        return f"({self.last_id}, {', '.join(values)})"

    def fill(self, table):
        """An INSERT of a few rows."""
        nulls = self.pick(0, 0.2, 0.4)
        self.last_id %= 6
        return f"INSERT INTO {table} VALUES {self.several(lambda: self.row(nulls), 5, 2)}"

    # Expressions

    def column(self, scope, *names):
        return f"{self.pick(*scope)}.{self.pick(*names or ('id', 'a', 'a', 'b'))}"

    def integer(self, scope, depth=0):
        if self.chance(0.7):
            return self.column(scope)
        if depth and self.chance(0.4):
            return self.scalar_subquery(scope, depth - 1)
        return self.pick(
            self.number,
            lambda: f"({self.column(scope)} {self.pick(*'+-*&|')} {self.integer(scope)})",
            lambda: f"(- {self.integer(scope)})",
            lambda: f"nullif({self.column(scope)}, {self.number()})",
            # BIGINT first, or PREPARE fails: see docs/correctness.md.
            lambda: f"coalesce({self.column(scope, 'b')}, {self.integer(scope)})",
            lambda: (
                f"CASE WHEN {self.condition(scope, depth)} THEN {self.integer(scope)}"
                f"{self.pick('', ' ELSE ' + self.number())} END"
            ),
        )

    def comparison(self, left, right):
        """A test of `left` against one or more values that `right` makes."""
        negation = self.pick("", "NOT ")
        return self.pick(
            lambda: f"{left} {self.pick(*COMPARISONS)} {right()}",
            lambda: f"{right()} {self.pick(*COMPARISONS)} {left}",
            lambda: f"{left} {self.pick(*DISTINCTIONS)} {right()}",
            lambda: f"{left} {negation}BETWEEN {right()} AND {right()}",
            lambda: f"{left} {negation}IN ({self.several(right, 5)}{self.pick('', '', ', NULL')})",
        )

    def simple_condition(self, scope):
        def time():
            literal = self.pick("TIMESTAMP ", "") + self.instant(".5", ".2501")
            return self.pick(literal, literal, self.column(scope, "sec", "ms"))

        def two_lists():
            column = self.column(scope)
            tests = [
                f"{column} {self.pick('', 'NOT ')}IN "
                f"({self.several(lambda: self.pick(*'01234', 'NULL', self.column(scope)), 4)})"
                for _ in range(2)
            ]
            return self.pick(" AND ", " OR ").join(tests)

        rounded = f"CAST({self.column(scope, 'd')} AS DECIMAL(6, {self.pick(1, 3)}))"
        test = self.pick(
            lambda: self.comparison(self.integer(scope), self.number),
            lambda: self.comparison(self.column(scope), self.number),
            lambda: self.comparison(self.integer(scope), lambda: self.integer(scope)),
            lambda: self.comparison(self.column(scope, "s"), self.text),
            lambda: self.comparison(self.column(scope, "sec", "ms"), time),
            lambda: self.comparison(rounded, lambda: f"CAST({self.decimal()} AS DECIMAL(6, 1))"),
            lambda: f"{self.integer(scope)} IS {self.pick('', 'NOT ')}NULL",
            lambda: self.column(scope, "f"),
            two_lists,
        )
        return f"({test})"

    def condition(self, scope, depth=0):
        """`depth` is how many levels of subqueries it may have."""

        def part():
            return self.condition(scope, depth if self.chance(0.6) else 0)

        if self.chance(0.6):
            if depth and self.chance(0.8):
                return f"({self.subquery_condition(scope, depth - 1)})"
            return self.simple_condition(scope)
        return self.pick(
            lambda: f"({part()} AND {part()})",
            lambda: f"({part()} OR {part()})",
            lambda: f"({part()} {self.pick('AND', 'OR')} {self.simple_condition(scope)})",
            lambda: f"(NOT {part()})",
            lambda: f"({part()} IS {self.pick('', 'NOT ')}{self.pick('NULL', 'TRUE', 'FALSE')})",
            lambda: f"(CASE WHEN {part()} THEN {self.simple_condition(scope)} ELSE {part()} END)",
        )

    def aggregate(self, scope):
        function = self.pick("count(", "count(DISTINCT ", "min(", "max(", "sum(")
        return self.pick("count(*)", *[f"{function}{self.column(scope)})"] * 3)

    # Subqueries

    def subquery_condition(self, scope, depth):
        value, negation = self.integer(scope), self.pick("", "NOT ")
        quantified = f"{self.pick(*COMPARISONS)} {self.pick('ANY', 'ALL')}"
        return self.pick(
            lambda: f"{value} {negation}IN ({self.subquery(scope, depth)})",
            lambda: f"{value} NOT IN ({self.subquery(scope, depth)})",
            lambda: f"{value} {quantified} ({self.subquery(scope, depth)})",
            lambda: f"{negation}EXISTS ({self.subquery(scope, depth)})",
            lambda: f"{value} {self.pick(*COMPARISONS)} {self.scalar_subquery(scope, depth)}",
            lambda: (
                f"{self.column(scope, 'sec', 'ms')} {negation}IN "
                f"(SELECT {self.pick('sec', 'ms')} FROM {self.pick(*TABLES)})"
            ),
        )

    def rows(self, outer, depth, comparisons):
        """The FROM and WHERE of a subquery, and its scope. `comparisons` may correlate it."""
        correlated = self.chance(0.5)
        source, scope = self.source(0.2, aliased=correlated)
        tests = [self.condition(scope, depth)] if self.chance(0.5) else []
        for _ in range(self.pick(1, 1, 2) if correlated else 0):
            tests.append(f"{self.column(scope)} {self.pick(*comparisons)} {self.column(outer)}")
        where = " WHERE " + " AND ".join(f"({test})" for test in tests) if tests else ""
        return f"FROM {source}{where}", scope

    def aggregated(self, outer, depth):
        rows, scope = self.rows(outer, depth, ["="])
        total = self.aggregate(scope)
        value = self.pick(total, total, f"coalesce(CAST({total} AS BIGINT), 2)", f"{total} + 1")
        test = f"{self.aggregate(scope)} {self.pick(*COMPARISONS)} {self.number()}"
        return f"SELECT {value} {rows}{self.pick('', '', ' HAVING ' + test)}"

    def scalar_subquery(self, outer, depth):
        return f"({self.aggregated(outer, depth)})"

    def subquery(self, outer, depth):
        """A query of one integer column."""
        if self.chance(0.2):
            return self.aggregated(outer, depth)
        if self.chance(0.1):
            return f"SELECT * FROM ({self.set_operation(1, 0)}) AS {self.alias()}"
        if self.chance(0.1):
            rows, scope = self.rows(outer, depth, ["="])
            return f"SELECT {self.aggregate(scope)} {rows} GROUP BY {self.column(scope)}"
        rows, scope = self.rows(outer, depth, ["=", "=", "=", "<", "<>", DISTINCTIONS[1]])
        return f"SELECT {self.pick('', '', 'DISTINCT ')}{self.integer(scope)} {rows}"

    # Queries

    def source(self, joins, aliased=True):
        """What follows FROM, and its scope. `joins` is the chance of each further table."""
        table = self.pick(*TABLES)
        scope = [self.alias() if aliased else table]
        text = f"{table} AS {scope[0]}" if aliased else table
        while len(scope) < 3 and self.chance(joins):
            name, table = self.alias(), self.pick(*TABLES)
            if self.chance(0.2):
                table = f"(SELECT * FROM {table} WHERE {self.condition([table])})"
            names = self.pick((), (), (), ("sec", "ms"))
            operator = self.pick("=", "=", "=", "<", DISTINCTIONS[1])
            on = f"({self.column(scope, *names)} {operator} {self.column([name], *names)})"
            scope = [*scope, name]
            if self.chance(0.3):
                on += f" {self.pick('AND', 'AND', 'OR')} {self.condition(scope)}"
            kind = self.pick("INNER", "INNER", "LEFT", "RIGHT", "FULL")
            text += f" {kind} JOIN {table} AS {name} ON {on}"
        return text, scope

    def where(self, scope, depth):
        return f" WHERE {self.condition(scope, depth)}" if self.chance(0.85) else ""

    def select(self, width, depth):
        """A query of integer columns c0, c1 and so on."""
        source, scope = self.source(0.35, aliased=self.chance(0.5))
        rest = f"FROM {source}{self.where(scope, depth)}"
        if self.chance(0.25):
            key = self.column(scope)
            values = [key] + [self.aggregate(scope) for _ in range(width)]
            rest += f" GROUP BY {self.pick(key, key, f'ROLLUP ({key})')}"
            if self.chance(0.3):
                rest += f" HAVING {self.comparison(self.aggregate(scope), self.number)}"
        else:
            values = [self.integer(scope, depth) for _ in range(width)]
        values = ", ".join(f"{value} AS c{n}" for n, value in enumerate(values[:width]))
        return f"SELECT {self.pick('', '', '', 'DISTINCT ')}{values} {rest}"

    def set_operation(self, width, depth):
        left = self.set_operation(width, 0) if self.chance(0.2) else self.select(width, depth)
        return f"({left}) {self.pick(*SET_OPERATIONS)} ({self.select(width, 0)})"

    def query(self):
        table, width = self.pick(*TABLES), self.pick(1, 2)
        return self.pick(
            lambda: f"SELECT id, a, b FROM {table} WHERE {self.condition([table], 1)}",
            lambda: f"SELECT id, {self.condition([table], self.pick(0, 1))} AS c FROM {table}",
            lambda: self.select(2, self.pick(0, 1, 1, 2)),
            lambda: self.set_operation(width, self.pick(0, 0, 1)),
            lambda: (
                f"SELECT * FROM ({self.pick(self.select(2, 1), self.set_operation(2, 0))}) AS q "
                f"WHERE {self.comparison('c0', self.number)}"
            ),
        )

    # Changes

    def assignments(self, scope, depth):
        names = self.random.sample(["a", "b"], self.pick(1, 2))
        return ", ".join(f"{name} = ({self.integer(scope, depth)}) % 5" for name in names)

    def merge(self, table):
        # Grouped, so that no row of the target matches two of the source.
        source = (
            "SELECT a, min(id) AS id, max(b) AS b, min(s) AS s, bool_or(f) AS f, min(d) AS d, "
            f"min(sec) AS sec, max(ms) AS ms FROM {self.pick(*TABLES)} GROUP BY a"
        )

        def clause(kind, scope, action):
            test = f" AND {self.condition(scope, 1)}" if self.chance(0.7) else ""
            return f" WHEN {kind}{test} THEN {action}"

        def alter(scope):
            return self.pick("DELETE", lambda: f"UPDATE SET {self.assignments(scope, 0)}")

        insert = "INSERT (id, a, s) VALUES (src.id, src.b, src.s)"
        clauses = [
            clause("MATCHED", ["dst", "src"], alter(["dst", "src"])),
            clause("NOT MATCHED", ["src"], insert),
            clause("NOT MATCHED BY SOURCE", ["dst"], alter(["dst"])),
        ]
        return (
            f"MERGE INTO {table} AS dst USING ({source}) AS src ON {self.column(['dst'])} = src.a"
            + "".join(self.random.sample(clauses, self.pick(1, 2, 3)))
        )

    def change(self, table):
        return self.pick(
            lambda: f"DELETE FROM {table} WHERE {self.condition([table], 1)}",
            lambda: f"UPDATE {table} SET {self.assignments([table], 1)}{self.where([table], 1)}",
            lambda: self.merge(table),
            lambda: (
                f"INSERT INTO {table} (id, a, b) SELECT {self.number()}, c0 % 5, c1 % 5 "
                f"FROM ({self.set_operation(2, 1)}) AS q ORDER BY c0, c1 LIMIT 3"
            ),
        )
