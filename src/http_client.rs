//! HTTP requests from code that is not asynchronous.

use reqwest::{Client, ClientBuilder, Response};

const MAX_TEXT_BYTES: usize = 16 << 20;

/// A client for [`block_on`]. It keeps no connections, since none outlives the runtime that opened it.
pub fn new(configure: impl Fn(ClientBuilder) -> ClientBuilder) -> reqwest::Result<Client> {
    let agent = concat!("antiphon/", env!("CARGO_PKG_VERSION"));
    let builder = || configure(Client::builder().user_agent(agent).pool_max_idle_per_host(0));
    // A machine with no root certificates can still use plain HTTP.
    builder().build().or_else(|_| builder().tls_certs_only([]).build())
}

/// Unlike `reqwest::blocking`, this may be called on a runtime's thread, which is where models and data sets are loaded.
pub fn block_on<T: Send>(work: impl Future<Output = T> + Send) -> T {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime starts");
        let result = runtime.block_on(work);
        // Dropping it would wait for a name lookup that has been given up.
        runtime.shutdown_background();
        result
    };
    std::thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub async fn text(mut response: Response) -> Result<String, String> {
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await.map_err(root_of)? {
        if body.len() + bytes.len() > MAX_TEXT_BYTES {
            return Err(format!("the answer is longer than {} MiB", MAX_TEXT_BYTES >> 20));
        }
        body.extend_from_slice(&bytes);
    }
    Ok(String::from_utf8_lossy(&body).into())
}

/// The cause, without the address, which may hold a password and is not for clients to know.
pub fn root_of(error: reqwest::Error) -> String {
    anyhow::Error::from(error.without_url()).root_cause().to_string()
}
