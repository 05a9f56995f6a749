//! The Arrow IPC stream format.

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::writer::StreamWriter;

use super::Encoder;
use super::views::{plain_batches, plain_schema};
use crate::cli::failure::Failure;

/// Strings are written without views: a view would bring along all of the page that it points into.
pub(super) struct Ipc {
    schema: SchemaRef,
    writer: StreamWriter<Vec<u8>>,
}

impl Ipc {
    pub(super) fn new(schema: &Schema) -> Result<Self, Failure> {
        let schema = plain_schema(schema);
        let writer = StreamWriter::try_new(Vec::new(), &schema)?;
        Ok(Self { schema, writer })
    }
}

impl Encoder for Ipc {
    fn encode(&mut self, batch: &RecordBatch, bytes: &mut Vec<u8>) -> Result<(), Failure> {
        for batch in plain_batches(batch, &self.schema)? {
            self.writer.write(&batch)?;
        }
        bytes.append(self.writer.get_mut());
        Ok(())
    }

    fn finish(&mut self, bytes: &mut Vec<u8>) -> Result<(), Failure> {
        self.writer.finish()?;
        bytes.append(self.writer.get_mut());
        Ok(())
    }
}
