//! Calls: sessions whose sound travels apart from their events, over WebRTC or a telephone line.
//!
//! In both the server knows what has been played, so `output_buffer` truncates a reply with no help from a client. An
//! application follows and steers a call with a sideband socket, which is an ordinary `/v1/realtime` with a `call_id`.

mod output_buffer;
mod twilio;
mod webrtc;

use actix_web::{HttpResponse, web};

use super::State;
use super::access::KeyHolder;
use super::refusal::Refusal;
pub use twilio::Twilio;
pub use webrtc::Port;

pub fn routes(config: &mut web::ServiceConfig, twilio: Option<web::Data<Twilio>>) {
    twilio.map(|twilio| config.app_data(twilio));
    config
        .route("/v1/realtime/calls", web::post().to(webrtc::answer))
        // As it was in beta.
        .route("/v1/realtime", web::post().to(webrtc::answer))
        .route("/v1/realtime/calls/{call_id}/hangup", web::post().to(hang_up))
        .route(twilio::VOICE, web::post().to(twilio::answer))
        .route(twilio::STREAM, web::get().to(twilio::upgrade));
}

async fn hang_up(
    KeyHolder(tenant): KeyHolder,
    call_id: web::Path<String>,
    state: web::Data<State>,
) -> Result<HttpResponse, Refusal> {
    state.warm()?.sessions.hang_up(tenant, &call_id).await.ok_or_else(Refusal::no_such_call)?;
    Ok(HttpResponse::Ok().finish())
}
