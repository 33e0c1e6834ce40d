//! Who may use the server: API keys, client secrets, and which web pages.

use std::collections::HashMap;
use std::future::{Ready, ready};

use actix_web::body::MessageBody;
use actix_web::dev::{Payload, ServiceRequest, ServiceResponse};
use actix_web::http::header::{self, HeaderValue};
use actix_web::http::{Method, StatusCode};
use actix_web::middleware::Next;
use actix_web::{FromRequest, HttpRequest, HttpResponse, ResponseError, web};
use url::{Host, Url};

use super::State;
use super::refusal::Refusal;
use super::secrets::{self, Signer};
use crate::config::{self, canonical_origin};
use crate::engine::Tenant;
use crate::protocol::{Dialect, Message, SettingsPatch};

/// A browser cannot set a WebSocket's headers, so it offers its key as a subprotocol.
const KEY_SUBPROTOCOL: &str = "openai-insecure-api-key.";

pub struct Access {
    /// By tenant. With no keys there is one, whose secrets prove nothing and only carry settings.
    signers: Vec<Signer>,
    /// By the id that a key's secrets name. A lookup's timing can give away only that, which is no secret.
    tenants: HashMap<secrets::KeyId, Tenant>,
    needs_key: bool,
    allows_anonymous: bool,
    origins: Vec<String>,
}

/// The holder of a key or of a client secret.
pub struct Caller {
    pub tenant: Tenant,
    /// What its client secret asks of each session.
    pub settings: SettingsPatch,
    holds_key: bool,
}

/// The holder of a key itself.
pub struct KeyHolder(pub Tenant);

impl Caller {
    pub fn key_holder(&self) -> Result<KeyHolder, Refusal> {
        let message = "a client secret only opens sessions; this route needs an API key";
        let refusal = || Refusal::guard(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
        self.holds_key.then_some(KeyHolder(self.tenant)).ok_or_else(refusal)
    }
}

impl Access {
    pub fn new(config: &config::Server) -> Self {
        let needs_key = !config.api_keys.is_empty();
        let keys = config.api_keys.iter().map(|key| key.reveal()).chain((!needs_key).then_some(""));
        let signers: Vec<Signer> = keys.map(Signer::new).collect();
        let origin = |written: &String| canonical_origin(written).unwrap_or_else(|| written.clone());
        Self {
            tenants: signers.iter().enumerate().map(|(index, signer)| (signer.id, Tenant(index))).collect(),
            signers,
            needs_key,
            allows_anonymous: config.allow_anonymous,
            origins: config.allowed_origins.iter().map(origin).collect(),
        }
    }

    pub fn signer(&self, tenant: Tenant) -> &Signer {
        &self.signers[tenant.0]
    }

    fn identify(&self, request: &HttpRequest) -> Result<Caller, Refusal> {
        self.check_host(request)?;
        let unauthorised = |message| Refusal::guard(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
        let anybody = |tenant| Caller { tenant, settings: SettingsPatch::default(), holds_key: true };
        let token = token(request);
        let sealed = token.and_then(secrets::Sealed::read);
        let signed = sealed.and_then(|sealed| {
            let tenant = *self.tenants.get(&sealed.key_id())?;
            Some((tenant, self.signer(tenant).open(&sealed)?))
        });
        match (signed, token) {
            (Some((_, secret)), _) if secret.expires_at <= secrets::now() => {
                Err(unauthorised("the client secret has expired"))
            }
            (Some((tenant, secret)), _) => {
                let settings = Message::parse(&secret.session, Dialect::Ga, usize::MAX)?.secret_settings()?;
                Ok(Caller { tenant, settings, holds_key: !self.needs_key })
            }
            _ if !self.needs_key => Ok(anybody(Tenant::default())),
            (None, Some(key)) => {
                let given = Signer::new(key);
                let tenant = self.tenants.get(&given.id).filter(|tenant| self.signer(**tenant).has_key_of(&given));
                tenant.copied().map(anybody).ok_or_else(|| unauthorised("the API key is not one of this server's"))
            }
            (None, None) => Err(unauthorised("this server needs an API key, as `Authorization: Bearer KEY`")),
        }
    }

    /// A stranger can point a name of their own at this machine, and so can a proxy that was not meant to be open.
    fn check_host(&self, request: &HttpRequest) -> Result<(), Refusal> {
        let Some(own) = own_url(request).filter(|_| !self.needs_key && !self.allows_anonymous) else { return Ok(()) };
        let names_it = |origin: &String| Url::parse(origin).is_ok_and(|origin| origin.host() == own.host());
        if is_loopback(&own) || is_address(&own) || self.origins.iter().any(names_it) {
            return Ok(());
        }
        let message = "a server with no API keys answers only to localhost and to its address; \
            set server.api_keys, or start it with --allow-anonymous";
        Err(Refusal::guard(StatusCode::FORBIDDEN, "host_not_allowed", message))
    }

    fn allows(&self, origin: &HeaderValue, request: &HttpRequest) -> bool {
        let origin = origin.to_str().unwrap_or_default();
        let is_listed = self.origins.iter().any(|listed| listed == "*" || listed.eq_ignore_ascii_case(origin));
        let Ok(page) = Url::parse(origin) else { return is_listed };
        let is_own = own_url(request).is_some_and(|own| own.host() == page.host() && own.port() == page.port());
        is_listed
            || match self.needs_key {
                // A stranger's page has no key.
                true => is_own || self.origins.is_empty(),
                // A page that is "ours" by name may be a stranger's, whose name now leads here.
                false => is_loopback(&page) || (is_own && is_address(&page)),
            }
    }
}

fn token(request: &HttpRequest) -> Option<&str> {
    let values = |name| request.headers().get_all(name).filter_map(|value| value.to_str().ok());
    let bearer = values(header::AUTHORIZATION)
        .find_map(|value| value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")));
    let mut offers = values(header::SEC_WEBSOCKET_PROTOCOL).flat_map(|value| value.split(','));
    bearer.map(|(_, key)| key.trim()).or_else(|| offers.find_map(|offer| offer.trim().strip_prefix(KEY_SUBPROTOCOL)))
}

/// The name that the client knows the server by.
fn own_url(request: &HttpRequest) -> Option<Url> {
    let header = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    let host = header.or(request.uri().authority().map(|authority| authority.as_str()))?;
    Url::parse(&format!("http://{host}")).or_else(|_| Url::parse("http://unreadable.invalid")).ok()
}

fn is_address(url: &Url) -> bool {
    matches!(url.host(), Some(Host::Ipv4(_) | Host::Ipv6(_)))
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    }
}

fn access(request: &HttpRequest) -> &Access {
    &request.app_data::<web::Data<State>>().expect("every route has the state").access
}

impl FromRequest for Caller {
    type Error = Refusal;
    type Future = Ready<Result<Self, Refusal>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(access(request).identify(request))
    }
}

impl FromRequest for KeyHolder {
    type Error = Refusal;
    type Future = Ready<Result<Self, Refusal>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(access(request).identify(request).and_then(|caller| caller.key_holder()))
    }
}

/// Turns away the pages that are not allowed, and tells the browsers of the others that they are.
pub async fn screen_pages(
    request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> actix_web::Result<ServiceResponse> {
    let Some(origin) = request.headers().get(header::ORIGIN).cloned() else {
        return Ok(next.call(request).await?.map_into_boxed_body());
    };
    if !access(request.request()).allows(&origin, request.request()) {
        let message = "pages of this origin may not use the server; add it to server.allowed_origins";
        return Ok(request
            .into_response(Refusal::guard(StatusCode::FORBIDDEN, "origin_not_allowed", message).error_response()));
    }
    let mut response = if request.method() == Method::OPTIONS {
        let mut leave = HttpResponse::NoContent();
        leave.insert_header((header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"));
        if let Some(wanted) = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
            leave.insert_header((header::ACCESS_CONTROL_ALLOW_HEADERS, wanted));
        }
        request.into_response(leave)
    } else {
        next.call(request).await?.map_into_boxed_body()
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    // It names a call.
    response.headers_mut().insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("Location"));
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("Origin"));
    Ok(response)
}
