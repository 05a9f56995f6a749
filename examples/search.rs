//! Vector and full-text search in SQL, on a folder of tables.

use std::collections::HashMap;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_lance::SessionContextExt;

const STATEMENTS: [&str; 4] = [
    "CREATE TABLE notes AS
     SELECT id, body, arrow_cast(vector, 'FixedSizeList(2, Float32)') AS vector
     FROM (VALUES (1, 'green tea', [0.0, 1.0]), (2, 'black tea', [0.2, 0.9]), (3, 'jam', [1.0, 0.0]))
          AS rows(id, body, vector)",
    "CREATE INDEX words ON notes (body) USING INVERTED",
    // The condition applies before the top k, so two rows come back.
    "SELECT body, _distance FROM lance_vector_search(notes, vector, [0.0, 1.0], k => 2) WHERE id > 1",
    "SELECT body, _score FROM lance_fts(notes, body, 'tea', k => 10)",
];

#[tokio::main]
async fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let ctx = SessionContext::new();
    let location = folder.path().to_string_lossy();
    ctx.register_lance_schema("public", &location, HashMap::new())
        .await?;
    for statement in STATEMENTS {
        let result = ctx.lance_sql(statement).await?;
        if !result.schema().fields().is_empty() {
            result.show().await?;
        }
    }
    Ok(())
}
