//! The server's settings. `configs/default.toml` explains each.

mod calls;
mod pipeline;
mod problem;
mod remote;
mod server;
mod session;
mod sizing;

use std::path::Path;

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Serialize};

pub use calls::{Recording, TWILIO_TOKEN_VARIABLE, Twilio, Webrtc};
pub use pipeline::*;
use problem::{describe, line_at};
pub use remote::{REMOTE_KEY_VARIABLE, Remote};
pub use server::{LogFormat, Secret, Server, canonical_origin};
pub use session::Session;

/// Holds more API keys, with commas between them.
pub const KEYS_VARIABLE: &str = "ANTIPHON_API_KEYS";

#[derive(Clone, Debug, Default, Deserialize, Serialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub session: Session,
    pub webrtc: Webrtc,
    pub twilio: Twilio,
    pub recording: Recording,
    pub compute: Compute,
    pub hearing: Hearing,
    pub sight: Sight,
    pub thinker: Thinker,
    pub remote: Remote,
    pub talker: Talker,
    pub code2wav: Code2wav,
    #[serde(skip)]
    pub stated: sizing::Stated,
}

impl Config {
    /// The defaults, overlaid with the file if there is one. Every error is a single line.
    pub fn load(path: Option<&Path>) -> anyhow::Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let name = path.display();
        let bytes = std::fs::read(path).with_context(|| format!("cannot read the config file {name}"))?;
        if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
            bail!("{name}: the file is UTF-16; save it as UTF-8");
        }
        let text = std::str::from_utf8(&bytes)
            .map_err(|error| anyhow!("{name}:{}: the file is not UTF-8", line_at(&bytes, error.valid_up_to())))?;
        let config = Self::parse(text).map_err(|problem| anyhow!("{name}:{problem}"))?;
        config.check().map_err(|problem| anyhow!("{name}: {problem}"))?;
        Ok(config)
    }

    /// Adds the keys of [`KEYS_VARIABLE`], given its value.
    pub fn add_keys(&mut self, list: &str) -> anyhow::Result<()> {
        let keys: Vec<Secret> = list.split(',').map(str::trim).filter(|key| !key.is_empty()).map(Into::into).collect();
        server::check_keys(&keys).map_err(|problem| anyhow!("{KEYS_VARIABLE}: {problem}"))?;
        self.server.api_keys.extend(keys);
        Ok(())
    }

    /// Raises the batches and limits that the file leaves out to what a GPU of this size can take.
    pub fn suit_gpu(&mut self, processors: usize, memory_bytes: usize) {
        let tables = (&mut self.server, &mut self.hearing, &mut self.thinker);
        sizing::suit_gpu(tables, &self.stated, processors, memory_bytes);
    }

    /// The GPUs that each stage asks for, under the key that names them.
    pub fn placements(&self) -> [(&'static str, &[usize]); 4] {
        [
            ("hearing.gpus", &self.hearing.gpus),
            ("sight.gpus", &self.sight.gpus),
            ("thinker.gpus", &self.thinker.gpus),
            ("talker.gpus", &self.talker.gpus),
        ]
    }

    /// What the types alone do not rule out. The upper limits only keep a slip from exhausting the machine.
    fn check(&self) -> Result<(), String> {
        let Self { server, compute, hearing, sight, thinker, remote, talker, code2wav, session, .. } = self;
        let context = thinker.context_tokens.get();
        for (key, value, range) in [
            ("server.max_sessions", server.max_sessions, 1..=1 << 20),
            ("server.max_json_depth", server.max_json_depth, 8..=127),
            ("session.max_pixels", session.max_pixels.get() as usize, 1..=Session::default().max_pixels.get() as usize),
            ("recording.max_file_bytes", self.recording.max_file_bytes as usize, 64_000..=4_000_000_000),
            ("compute.threads", compute.threads, 0..=1024),
            ("hearing.min_window_s", hearing.min_window_s.get(), 1..=30),
            ("hearing.workers", hearing.workers.get(), 1..=64),
            ("hearing.batch", hearing.batch.get(), 1..=64),
            ("sight.workers", sight.workers.get(), 1..=64),
            ("thinker.context_tokens", context, 128..=1 << 20),
            (
                "thinker.cache_tokens",
                if thinker.cache_tokens == 0 { context } else { thinker.cache_tokens },
                context..=1 << 22,
            ),
            ("thinker.workers", thinker.workers.get(), 1..=64),
            ("talker.workers", talker.workers.get(), 1..=64),
            ("code2wav.workers", code2wav.workers.get(), 1..=64),
        ] {
            if !range.contains(&value) {
                return Err(format!("{key}: {value} is not between {} and {}", range.start(), range.end()));
            }
        }
        for (key, value, range) in [
            ("talker.noise", talker.noise, 0.0..=2.0),
            ("talker.temperature", talker.temperature, 0.0..=2.0),
            ("talker.top_p", talker.top_p, 0.0..=1.0),
            ("talker.repetition_penalty", talker.repetition_penalty, 1.0..=2.0),
            ("talker.predictor_temperature", talker.predictor_temperature, 0.0..=2.0),
            ("talker.predictor_top_p", talker.predictor_top_p, 0.0..=1.0),
        ] {
            if !range.contains(&value) {
                return Err(format!("{key}: {value} is not between {} and {}", range.start(), range.end()));
            }
        }
        self.webrtc.public_address(0)?;
        self.twilio.public_url()?;
        if ![80, 1000].contains(&session.unit_ms) || (session.strict_packets && session.unit_ms != 80) {
            Err(format!("session.unit_ms: {} is neither 80 nor, without strict_packets, 1000", session.unit_ms))
        } else if talker.enabled && talker.voices.is_empty() {
            Err("talker.voices: name a voice, or set talker.enabled to false".into())
        } else if let (true, Err(problem)) = (remote.is_used(), remote.endpoint()) {
            Err(format!("remote.url: {problem}"))
        } else {
            server.check()
        }
    }

    /// An error reads `line: key: what is wrong`.
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        let document = toml::Deserializer::parse(text).map_err(|error| describe(text, &error, None))?;
        let config = serde_path_to_error::deserialize(document)
            .map_err(|error| describe(text, error.inner(), Some(error.path().to_string())))?;
        Ok(Self { stated: toml::from_str(text).map_err(|error| describe(text, &error, None))?, ..config })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_saved_on_windows_loads() {
        let config = Config::parse("\u{feff}# Ours\r\n[server]\r\nport = 9000\r\n").unwrap();
        assert_eq!(config.server, Server { port: 9000, ..Server::default() });
    }

    #[test]
    fn the_shipped_files_load_and_the_default_one_states_the_defaults() {
        let load =
            |name| Config::load(Some(&Path::new(env!("CARGO_MANIFEST_DIR")).join("configs").join(name))).unwrap();
        assert_eq!(load("default.toml"), Config::default());
        assert!(load("remote.toml").remote.is_used());
        for name in ["gpu.toml", "qwen3-vl-gpu.toml", "qwen3-vl-laptop.toml", "whisper.toml"] {
            assert_ne!(load(name), Config::default(), "{name}");
        }
        assert_ne!(load("tiny.toml").thinker.model, Config::default().thinker.model);
    }

    #[test]
    fn what_is_printed_loads_again_and_hides_keys() {
        let mut config = Config::parse("compute.device = 'CUDA:2'\nsession.instructions = \"a\\n'b'\"").unwrap();
        assert_eq!(Config::parse(&toml::to_string(&config).unwrap()).unwrap(), config);
        config.add_keys(" sesame-sesame-sesame,").unwrap();
        assert!(!format!("{config:?}{}", toml::to_string(&config).unwrap()).contains("sesame"));
    }

    #[test]
    fn values_that_cannot_work_are_refused_by_key() {
        for text in [
            "thinker.cache_tokens = 1000",
            "talker.noise = nan",
            "talker.voices = []",
            "server.max_load = 0.0",
            "session.unit_ms = 20",
            "webrtc.public_address = 'voice.example.com'",
            "webrtc.public_address = '0.0.0.0'",
            "twilio.public_url = 'http://voice.example.com'",
            "recording.max_file_bytes = 10",
            "server.api_keys = ['short']",
            "server.allowed_origins = ['example.com']",
            "server.allowed_origins = ['https://*.example.com']",
            "session.max_pixels = 36_000_001",
        ] {
            let error = Config::parse(text).unwrap().check().unwrap_err();
            assert!(text.starts_with(error.split(':').next().unwrap()), "{error}");
        }
    }

    #[test]
    fn an_error_is_one_line_with_the_line_and_the_key() {
        for (text, start, cause) in [
            ("[server]\n\nprot = 1\n", "3: server.prot: ", "`port`"),
            ("[server]\nport = 70000\n", "2: server.port: ", "70000"),
            ("[server]\r\nport = \"eighty\"\r\n", "2: server.port: ", "eighty"),
            ("[thinker]\nworkers = 0\n", "2: thinker.workers: ", "nonzero"),
            ("[compute]\nweights = \"int4\"\n", "2: compute.weights: ", "`int8`"),
            ("[compute]\ndevice = \"gpu\"\n", "2: compute.device: ", "cuda:N"),
            ("\n[sever]\n", "2: sever: ", "`server`"),
            ("[server]\nhost = local host\n", "2: host: ", "string"),
            ("[server]\nMax-Sessions = 1\n", "2: server.Max-Sessions: ", "mean `max_sessions`?"),
            ("[server]\napi_key = 'sesame'\n", "2: server.api_key: ", "mean `api_keys`?"),
            ("[server]\nvoices = []\n", "2: server.voices: ", "mean `talker.voices`?"),
            ("port = 1\n", "1: port: ", "mean `server.port` or `webrtc.port`?"),
            ("[sight]\nzzz = 1\n", "2: sight.zzz: ", "there are enabled, picture_tokens, gpus"),
            ("[server]\napi_keys = 'sesame'\n", "2: server.api_keys: ", "sequence"),
            ("[server]\napi_keys = [\n  sesame,\n]", "3: ", "string"),
        ] {
            let error = Config::parse(text).unwrap_err();
            assert!(error.starts_with(start) && error.contains(cause) && !error.contains('\n'), "{error}");
            assert!(!error.contains("sesame"), "{error}");
        }
    }
}
