//! For the secrets that give access to a session.

use crate::protocol::{Code, Error};

pub fn random_bytes<const COUNT: usize>() -> Result<[u8; COUNT], Error> {
    let mut bytes = [0; COUNT];
    getrandom::fill(&mut bytes).map_err(|cause| Error::new(Code::Engine, format!("no random numbers: {cause}")))?;
    Ok(bytes)
}
