//! As much of an ONNX file as it takes to find its weights.
//!
//! The field numbers are those of <https://github.com/onnx/onnx/blob/main/onnx/onnx.proto>.

use std::path::Path;

use anyhow::{Context, Result};
use prost::Message;
use prost::bytes::{Buf, Bytes};

const FLOAT: i32 = 1;

#[derive(Message)]
struct Model {
    #[prost(message, optional, tag = "7")]
    graph: Option<Graph>,
}

#[derive(Message)]
pub struct Graph {
    #[prost(message, repeated, tag = "1")]
    pub nodes: Vec<Node>,
    #[prost(message, repeated, tag = "5")]
    pub initializers: Vec<Initializer>,
}

#[derive(Message)]
pub struct Node {
    #[prost(string, repeated, tag = "1")]
    pub inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    #[prost(string, tag = "3")]
    pub name: String,
    #[prost(string, tag = "4")]
    pub operator: String,
    #[prost(message, repeated, tag = "5")]
    pub attributes: Vec<Attribute>,
}

#[derive(Message)]
pub struct Attribute {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int64, repeated, tag = "8")]
    pub ints: Vec<i64>,
}

#[derive(Message)]
pub struct Initializer {
    #[prost(int64, repeated, tag = "1")]
    dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    data_type: i32,
    #[prost(string, tag = "8")]
    pub name: String,
    /// A part of the file's bytes, not a copy.
    #[prost(bytes = "bytes", tag = "9")]
    raw_data: Bytes,
}

impl Initializer {
    pub fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|&dim| usize::try_from(dim).unwrap_or(0)).collect()
    }

    /// Unless it holds another type. They may not fill its shape.
    pub fn floats(&self) -> Option<Vec<f32>> {
        let values = self.raw_data.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
        (self.data_type == FLOAT).then(|| values.collect())
    }
}

pub fn read(path: &Path) -> Result<Graph> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(Bytes::from(bytes)).with_context(|| format!("{} is not an ONNX model", path.display()))
}

pub fn parse(bytes: impl Buf) -> Option<Graph> {
    Model::decode(bytes).ok()?.graph
}
