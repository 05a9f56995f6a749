//! Buffers rows until they can be written: in memory up to a budget, then in one temporary file.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::{Result, internal_err};
use datafusion::execution::TaskContext;
use datafusion::execution::disk_manager::RefCountedTempFile;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use parking_lot::Mutex;

pub(crate) struct SpillBuffer {
    runtime: Arc<RuntimeEnv>,
    memory: MemoryReservation,
    budget: usize,
    file: Option<Mutex<RefCountedTempFile>>,
    length: u64,
}

impl SpillBuffer {
    pub(crate) fn new(context: &TaskContext, budget: usize) -> Self {
        let consumer = MemoryConsumer::new("LanceWrite").with_can_spill(true);
        Self {
            runtime: context.runtime_env(),
            memory: consumer.register(context.memory_pool()),
            budget,
            file: None,
            length: 0,
        }
    }

    /// Reserves `bytes` more. False if the budget or the pool refuses, and the caller has to spill.
    pub(crate) fn try_hold(&mut self, bytes: usize) -> bool {
        self.memory.size() + bytes <= self.budget && self.memory.try_grow(bytes).is_ok()
    }

    /// Frees the reservation, once the caller has written or spilled all its rows.
    pub(crate) fn release(&mut self) {
        self.memory.free();
    }

    /// Appends `batches` to the file, and returns their byte range.
    pub(crate) fn spill(&mut self, batches: &[RecordBatch]) -> Result<Range<u64>> {
        let start = self.length;
        let Some(first) = batches.first() else {
            return Ok(start..start);
        };
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(Mutex::new(
                self.runtime.disk_manager.create_tmp_file("a Lance write")?,
            )),
        };
        let file = file.get_mut();
        let mut handle: &File = file.inner().as_file();
        handle.seek(SeekFrom::Start(start))?;
        let mut writer = StreamWriter::try_new_buffered(handle, first.schema_ref())?;
        batches.iter().try_for_each(|batch| writer.write(batch))?;
        writer.into_inner()?.flush()?;
        self.length = handle.stream_position()?;
        file.update_disk_usage()?;
        Ok(start..self.length)
    }

    pub(crate) fn read(&self, range: &Range<u64>) -> Result<Vec<RecordBatch>> {
        let length = range.end - range.start;
        let mut bytes = Vec::with_capacity(length as usize);
        if let Some(file) = &self.file {
            let file = file.lock();
            let mut handle: &File = file.inner().as_file();
            handle.seek(SeekFrom::Start(range.start))?;
            handle.take(length).read_to_end(&mut bytes)?;
        }
        if bytes.len() as u64 != length {
            return internal_err!("a temporary file of this write was cut short");
        }
        let (mut buffer, mut decoder) = (Buffer::from_vec(bytes), StreamDecoder::new());
        let mut batches = vec![];
        while !buffer.is_empty() {
            batches.extend(decoder.decode(&mut buffer)?);
        }
        decoder.finish()?;
        Ok(batches)
    }
}
