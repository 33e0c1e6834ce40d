//! Reads a checkpoint's JSON and safetensors files, and checks every shape.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::footprint::Footprint;
use super::hub::Checkpoint;
use super::stand_in;
use super::weight_cache::WeightCache;
use crate::compute::{Activation, Backend, Norm, Precision, Weights};

/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Random values repeat after this many, since copying is quicker than drawing. It is prime, so rows do not line up.
const RANDOM_PERIOD: usize = 262_139;

pub fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.strip_prefix('\u{feff}').map(String::from).unwrap_or(text))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("cannot understand {}", path.display()))
}

/// A convolution from PyTorch's order, which is output, input, tap.
pub fn conv_weights(values: &[f32], bias: Option<Vec<f32>>, inputs: usize, taps: usize) -> Weights {
    let by_tap = values
        .chunks(inputs * taps)
        .flat_map(|filter| (0..taps).flat_map(move |tap| filter[tap..].iter().step_by(taps).copied()));
    Weights { values: by_tap.collect(), bias, inputs, taps, activation: Activation::None }
}

/// A transposed convolution from PyTorch's order, which is input, output, tap. It becomes a causal convolution of `taps`
/// taps, whose every row holds `rate` rows of the result.
pub fn transposed_weights(values: &[f32], bias: Option<Vec<f32>>, [inputs, rate, taps]: [usize; 3]) -> Weights {
    let outputs = values.len() / (inputs * rate * taps);
    let mut rearranged = Vec::with_capacity(values.len());
    for (phase, output) in (0..rate).flat_map(|phase| (0..outputs).map(move |output| (phase, output))) {
        for tap in (0..taps).rev() {
            rearranged.extend(values[(output * taps + tap) * rate + phase..].iter().step_by(outputs * taps * rate));
        }
    }
    Weights { values: rearranged, bias: bias.map(|bias| bias.repeat(rate)), inputs, taps, activation: Activation::None }
}

/// From PyTorch's order, which has each channel's taps together, to a row for each tap and then one of biases.
pub fn depthwise_rows(values: &[f32], bias: &[f32], taps: usize) -> Vec<f32> {
    (0..taps).flat_map(|tap| values.iter().skip(tap).step_by(taps)).chain(bias).copied().collect()
}

/// Sized so that a layer keeps the size of its input. A norm's gains are near one, and biases near zero.
pub fn random_values(name: &str, shape: &[usize]) -> Vec<f32> {
    let mut random =
        fastrand::Rng::with_seed(name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(31) ^ u64::from(byte)));
    let (middle, size) = match shape {
        [_] if name.ends_with("weight") || name.ends_with("gamma") => (1.0, 0.3),
        [_] => (0.0, 0.1),
        _ => (0.0, (3.0 / shape.iter().skip(1).product::<usize>() as f32).sqrt()),
    };
    let count = shape.iter().product();
    let mut values = Vec::with_capacity(count);
    values.extend((0..RANDOM_PERIOD.min(count)).map(|_| middle + size * (2.0 * random.f32() - 1.0)));
    while values.len() < count {
        values.extend_from_within(..RANDOM_PERIOD.min(count - values.len()));
    }
    values
}

/// A checkpoint's tensors. They are read rather than mapped, so that the files never count as resident memory.
pub struct Tensors {
    /// With none, every tensor is made up.
    shards: Vec<Shard>,
    /// The `model_type` whose biases made-up layers have. With none, every layer has one.
    imitates: Option<String>,
    weight_cache: Option<WeightCache>,
    survey: Option<Survey>,
}

/// Counts the tensors that are asked for, and gives each with no values.
#[derive(Default)]
struct Survey {
    found: RefCell<Footprint>,
    /// Of the matrix that is being read.
    precision: Cell<Option<Precision>>,
}

trait Stored: Read + Seek {}
impl<T: Read + Seek> Stored for T {}

struct Shard {
    file: RefCell<Box<dyn Stored>>,
    data_start: u64,
    metadata: Metadata,
}

impl Shard {
    fn open(path: &Path) -> Result<Self> {
        let shard = File::open(path).map_err(Into::into).and_then(Self::new);
        shard.with_context(|| format!("cannot read {}", path.display()))
    }

    fn new(mut file: impl Stored + 'static) -> Result<Self> {
        let mut length = [0; 8];
        file.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        ensure!(length <= MAX_HEADER_BYTES, "it has no safetensors header");
        let mut header = vec![0; length as usize];
        file.read_exact(&mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header)?;
        ensure!(file.seek(SeekFrom::End(0))? - 8 - length >= metadata.data_len() as u64, "the file is cut short");
        Ok(Self { file: RefCell::new(Box::new(file)), data_start: 8 + length, metadata })
    }
}

impl Tensors {
    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }
        if checkpoint.is_random {
            let config: Value = read_json(&checkpoint.file("config.json")?)?;
            return Ok(Self { imitates: config["model_type"].as_str().map(String::from), ..Self::random() });
        }
        let index = match checkpoint.optional_file("model.safetensors")? {
            Some(_) => None,
            None => checkpoint.optional_file("model.safetensors.index.json")?,
        };
        let names: BTreeSet<String> = match index {
            Some(index) => read_json::<Index>(&index)?.weight_map.into_values().collect(),
            None => ["model.safetensors".into()].into(),
        };
        ensure!(!names.is_empty(), "its model.safetensors.index.json lists no tensors");
        let mut paths = names.iter().map(|name| checkpoint.file(name)).collect::<Result<Vec<_>, _>>()?;
        let shards = paths.iter().map(|path| Shard::open(path)).collect::<Result<_>>()?;
        // Shapes are checked against the config as they are packed.
        paths.push(checkpoint.file("config.json")?);
        let weight_cache = checkpoint.weight_cache.as_ref().and_then(|root| WeightCache::new(root, &paths).ok());
        Ok(Self { shards, imitates: None, weight_cache, survey: None })
    }

    /// One file of a checkpoint that may have no `config.json`.
    pub fn of_file(checkpoint: &Checkpoint, file: &str) -> Result<Self> {
        if checkpoint.is_random {
            return Ok(Self::random());
        }
        let paths =
            Vec::from_iter([checkpoint.file(file)?].into_iter().chain(checkpoint.optional_file("config.json")?));
        let weight_cache = checkpoint.weight_cache.as_ref().and_then(|root| WeightCache::new(root, &paths).ok());
        Ok(Self { shards: vec![Shard::open(&paths[0])?], weight_cache, ..Self::random() })
    }

    /// A safetensors file that is built into the binary, in zstd.
    pub fn embedded(packed: &[u8]) -> Result<Self> {
        let file = zstd::decode_all(packed)?;
        Ok(Self { shards: vec![Shard::new(Cursor::new(file))?], ..Self::random() })
    }

    /// Random weights of whatever shapes are asked for, the same each time.
    pub fn random() -> Self {
        Self { shards: Vec::new(), imitates: None, weight_cache: None, survey: None }
    }

    pub(super) fn survey(load: impl FnOnce(&Self) -> Result<()>) -> Result<Footprint> {
        let tensors = Self { survey: Some(Survey::default()), ..Self::random() };
        load(&tensors)?;
        Ok(tensors.survey.unwrap_or_default().found.into_inner())
    }

    /// Packs what `read` gives, unless an earlier start has left that in the weight cache under this name.
    pub fn matrix<B: Backend>(
        &self,
        b: &mut B,
        name: &str,
        precision: Precision,
        read: impl FnOnce() -> Result<Weights>,
    ) -> Result<B::Matrix> {
        let weight_cache = self.weight_cache.as_ref().filter(|_| precision == Precision::Int8);
        if let Some(matrix) = weight_cache.and_then(|weight_cache| weight_cache.take(b, name)) {
            return Ok(matrix);
        }
        self.survey.iter().for_each(|survey| survey.precision.set(Some(precision)));
        let matrix = b.matrix(&read()?, precision);
        self.survey.iter().for_each(|survey| survey.precision.set(None));
        weight_cache.inspect(|weight_cache| weight_cache.put(b, name, &matrix));
        Ok(matrix)
    }

    /// Linear layers that read the same input, each with its number of outputs, as one matrix.
    pub fn joined<B: Backend>(
        &self,
        b: &mut B,
        layers: &[(String, usize)],
        inputs: usize,
        activation: Activation,
        precision: Precision,
    ) -> Result<B::Matrix> {
        let read = |(layer, outputs): &(String, usize)| self.linear(layer, *outputs, inputs);
        let outputs: usize = layers.iter().map(|(_, outputs)| outputs).sum();
        self.matrix(b, &format!("{}-{outputs}x{inputs}-{activation:?}", layers[0].0), precision, || {
            let joined =
                layers[1..].iter().try_fold(read(&layers[0])?, |all, next| read(next).map(|next| all.stack(next)));
            Ok(joined?.with(activation))
        })
    }

    /// Whether its tensors are only being counted, and come with no values.
    pub(super) fn is_survey(&self) -> bool {
        self.survey.is_some()
    }

    fn has(&self, name: &str) -> bool {
        self.shards.is_empty() || self.shards.iter().any(|shard| shard.metadata.info(name).is_some())
    }

    /// As it is stored. A tensor that is made up has none.
    pub(super) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.shards.iter().find_map(|shard| Some(&shard.metadata.info(name)?.shape[..]))
    }

    pub fn values(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.read(name, shape, None)
    }

    /// The values at one index of a tensor's first axis. The rest is not read.
    pub(super) fn slice(&self, name: &str, shape: &[usize], index: usize) -> Result<Vec<f32>> {
        self.read(name, shape, Some((index, &shape[1..])))
    }

    /// These outputs of a matrix that holds several layers. The rest is not read.
    pub(super) fn part(&self, name: &str, shape: [usize; 2], outputs: Range<usize>) -> Result<Weights> {
        let values = self.read(name, &shape, Some((outputs.start, &[outputs.len(), shape[1]])))?;
        Ok(Weights { values, bias: None, inputs: shape[1], taps: 1, activation: Activation::None })
    }

    /// `part` is an index of the first axis, and the shape of what is to be read from there on.
    fn read(&self, name: &str, shape: &[usize], part: Option<(usize, &[usize])>) -> Result<Vec<f32>> {
        let (index, wanted) = (part.map(|(index, _)| index), part.map_or(shape, |(_, wanted)| wanted));
        if let Some(Survey { found, precision }) = &self.survey {
            found.borrow_mut().count(name, [shape, wanted], precision.get());
            return Ok(Vec::new());
        }
        if self.shards.is_empty() {
            return Ok(random_values(&index.map_or(name.into(), |index| format!("{name}.{index}")), wanted));
        }
        let found = self.shards.iter().find_map(|shard| Some((shard, shard.metadata.info(name)?)));
        let (shard, info) = found.with_context(|| format!("the weights have no tensor {name}"))?;
        ensure!(
            info.shape == shape,
            "the tensor {name} has the shape {:?}, but the config gives {shape:?}",
            info.shape
        );
        // Whole numbers come with a scale for each row.
        let scale = format!("{name}.scale");
        let is_scaled = info.dtype == Dtype::I8 && self.has(&scale) && !shape.is_empty() && index.is_none();
        let scales = if is_scaled { self.values(&scale, &shape[..1])? } else { Vec::new() };
        let decode: fn(&[u8], &mut Vec<f32>) = match info.dtype {
            Dtype::F32 => |bytes, out| out.extend(bytes.as_chunks().0.iter().map(|b| f32::from_le_bytes(*b))),
            Dtype::F16 => |bytes, out| out.extend(bytes.as_chunks().0.iter().map(|b| f16::from_le_bytes(*b).to_f32())),
            Dtype::BF16 => {
                |bytes, out| out.extend(bytes.as_chunks().0.iter().map(|b| bf16::from_le_bytes(*b).to_f32()))
            }
            // Tables of codes and flags.
            Dtype::I64 => |bytes, out| out.extend(bytes.as_chunks().0.iter().map(|b| i64::from_le_bytes(*b) as f32)),
            Dtype::I8 if is_scaled => |bytes, out| out.extend(bytes.iter().map(|b| f32::from(b.cast_signed()))),
            other => bail!("the tensor {name} is {other:?}, and only F32, F16 and BF16 can be loaded"),
        };
        let length = wanted.iter().product::<usize>() * info.dtype.bitsize() / 8;
        let start = info.data_offsets.0
            + index.unwrap_or(0) * shape.iter().skip(1).product::<usize>() * info.dtype.bitsize() / 8;
        let end = start + length;
        let mut file = shard.file.borrow_mut();
        file.seek(SeekFrom::Start(shard.data_start + start as u64))?;
        let mut values = Vec::with_capacity(wanted.iter().product());
        let mut buffer = vec![0; 1 << 16];
        for offset in (start..end).step_by(buffer.len()) {
            let bytes = &mut buffer[..(end - offset).min(1 << 16)];
            file.read_exact(bytes).with_context(|| format!("cannot read the tensor {name}"))?;
            decode(bytes, &mut values);
        }
        for (row, scale) in values.chunks_mut(shape.iter().skip(1).product::<usize>().max(1)).zip(scales) {
            row.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(values)
    }

    fn bias(&self, layer: &str, outputs: usize) -> Result<Option<Vec<f32>>> {
        let name = format!("{layer}.bias");
        let is_expected = self.imitates.as_ref().is_none_or(|model_type| stand_in::has_bias(model_type, layer));
        (is_expected && self.has(&name)).then(|| self.values(&name, &[outputs])).transpose()
    }

    /// A layer that has no bias. Its outputs are the first axis of `shape`, and its inputs all the others.
    pub fn unbiased(&self, layer: &str, shape: &[usize]) -> Result<Weights> {
        let (values, inputs) = (self.values(&format!("{layer}.weight"), shape)?, shape[1..].iter().product());
        Ok(Weights { values, bias: None, inputs, taps: 1, activation: Activation::None })
    }

    /// The same for one that has.
    pub fn biased(&self, layer: &str, shape: &[usize]) -> Result<Weights> {
        Ok(Weights { bias: Some(self.values(&format!("{layer}.bias"), &shape[..1])?), ..self.unbiased(layer, shape)? })
    }

    /// As [`Self::joined`], for layers that have no biases and whose names follow `prefix`.
    pub fn stacked<B: Backend>(
        &self,
        b: &mut B,
        (prefix, layers): (&str, &[(&str, usize)]),
        inputs: usize,
        activation: Activation,
        precision: Precision,
    ) -> Result<B::Matrix> {
        let read = |(layer, outputs): &(&str, usize)| self.unbiased(&format!("{prefix}.{layer}"), &[*outputs, inputs]);
        self.matrix(b, &format!("{prefix}.{}-{}x{inputs}", layers[0].0, layers[0].1), precision, || {
            let all = layers[1..].iter().try_fold(read(&layers[0])?, |all, next| read(next).map(|own| all.stack(own)));
            Ok(all?.with(activation))
        })
    }

    pub fn linear(&self, layer: &str, outputs: usize, inputs: usize) -> Result<Weights> {
        let values = self.values(&format!("{layer}.weight"), &[outputs, inputs])?;
        Ok(Weights { values, bias: self.bias(layer, outputs)?, inputs, taps: 1, activation: Activation::None })
    }

    pub fn conv(&self, layer: &str, outputs: usize, inputs: usize, taps: usize) -> Result<Weights> {
        let values = self.values(&format!("{layer}.weight"), &[outputs, inputs, taps])?;
        Ok(conv_weights(&values, self.bias(layer, outputs)?, inputs, taps))
    }

    pub fn rms_norm<B: Backend>(&self, b: &mut B, layer: &str, width: usize, epsilon: f32) -> Result<Norm<B::Tensor>> {
        Ok(Norm { weight: b.tensor(&self.values(&format!("{layer}.weight"), &[width])?, width), bias: None, epsilon })
    }

    /// A layer norm.
    pub fn norm<B: Backend>(&self, b: &mut B, layer: &str, width: usize, epsilon: f32) -> Result<Norm<B::Tensor>> {
        let bias = Some(b.tensor(&self.values(&format!("{layer}.bias"), &[width])?, width));
        Ok(Norm { bias, ..self.rms_norm(b, layer, width, epsilon)? })
    }
}
