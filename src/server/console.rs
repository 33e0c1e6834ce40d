//! The console at `/` and the operator's page, built into the binary.

use actix_web::{HttpResponse, web};

macro_rules! script {
    ($name:literal) => {
        (concat!("/console/", $name), "text/javascript", include_str!(concat!("console/", $name)))
    };
}

const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("console/index.html")),
    ("/operator", "text/html; charset=utf-8", include_str!("console/operator.html")),
    ("/console/style.css", "text/css", include_str!("console/style.css")),
    script!("call.js"),
    script!("capture.js"),
    script!("dom.js"),
    script!("http.js"),
    script!("key.js"),
    script!("latency.js"),
    script!("main.js"),
    script!("meter.js"),
    script!("notice.js"),
    script!("operator.js"),
    script!("picture.js"),
    script!("player.js"),
    script!("scroll.js"),
    script!("settings.js"),
    script!("socket.js"),
    script!("sound.js"),
    script!("turns.js"),
    script!("video.js"),
    script!("webrtc.js"),
];

pub fn routes(config: &mut web::ServiceConfig) {
    for &(path, content_type, body) in FILES {
        let policy = ("Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'");
        config.route(
            path,
            web::get().to(move || async move {
                HttpResponse::Ok().content_type(content_type).insert_header(policy).body(body)
            }),
        );
    }
}
