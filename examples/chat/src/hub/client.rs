//! The three requests that a download needs.
//!
//! `hf-hub` 1.0 cannot make them for us: over HTTP it starts a broken download again from zero, and checks no checksum.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::spec::is_relative_path;
use crate::dirs;

const MAX_REDIRECTS: usize = 5;
/// The bytes of a file's path that are escaped in a URL.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    repo: String,
}

/// The latest commit of a repository's main branch.
pub struct Listing {
    pub commit: String,
    pub files: Vec<String>,
}

/// A file on the hub.
pub struct Remote {
    pub name: String,
    pub size: u64,
    /// In hexadecimal: SHA-256 for a large file, git's SHA-1 for a small one.
    pub checksum: String,
    url: String,
}

impl Client {
    pub fn new(repo: &str) -> Self {
        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse::<u32>().ok());
        let timeout = Some(Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(30).into()));
        #[allow(deprecated, reason = "the other provider, aws-lc, is a second large C library to build")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("llama-paging/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(timeout)
            .timeout_per_read(timeout);
        let endpoint = env::var("HF_ENDPOINT").ok().filter(|endpoint| !endpoint.is_empty());
        Self {
            agent: config.build().new_agent(),
            endpoint: endpoint.as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').to_owned(),
            token: token(),
            repo: repo.to_owned(),
        }
    }

    pub fn list(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let url = format!("{}/api/models/{}/revision/main", self.endpoint, self.repo);
        let body = self.call(self.agent.get(url))?.body_mut().read_to_vec()?;
        let revision = serde_json::from_slice::<Revision>(&body).ok().filter(|revision| is_checksum(&revision.sha));
        let revision = revision.with_context(|| format!("{} did not answer with a list of files", self.endpoint))?;
        let files = revision.siblings.into_iter().map(|sibling| sibling.rfilename);
        Ok(Listing { commit: revision.sha, files: files.filter(|file| is_relative_path(file)).collect() })
    }

    pub fn describe(&self, commit: &str, name: &str) -> Result<Remote> {
        let mut url =
            format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.repo, utf8_percent_encode(name, ESCAPED));
        // Redirects within the hub are followed. One to the file's storage already has the size and the checksum.
        for _ in 0..MAX_REDIRECTS {
            let response = self.call(self.agent.head(&url).config().max_redirects(0).build())?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            if let Some(path) = header("location").filter(|location| location.starts_with('/')) {
                url = format!("{}{path}", self.endpoint);
                continue;
            }
            let size = header("x-linked-size").or(header("content-length")).and_then(|size| size.parse().ok());
            let etag = header("x-linked-etag").or(header("etag")).unwrap_or_default();
            let checksum = etag.trim_start_matches("W/").trim_matches('"').to_owned();
            ensure!(is_checksum(&checksum), "the server gave no checksum for {name}");
            let size = size.with_context(|| format!("the server gave no size for {name}"))?;
            return Ok(Remote { name: name.to_owned(), size, checksum, url });
        }
        bail!("too many redirects for {name}")
    }

    /// Asks for a file from `offset` on. Returns the offset that the server really starts from, with the bytes.
    pub fn read(&self, remote: &Remote, offset: u64) -> Result<(u64, impl Read + use<>)> {
        let mut request = self.agent.get(&remote.url);
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let response = self.call(request)?;
        let start = if response.status() == 206 { offset } else { 0 };
        Ok((start, response.into_body().into_reader().take(remote.size - start)))
    }

    fn call(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let endpoint = &self.endpoint;
        request.call().map_err(|error| match error {
            // The hub answers 401 for a repository that does not exist, so as not to reveal private ones.
            ureq::Error::StatusCode(code @ (401 | 403 | 404)) => {
                anyhow!("not found on {endpoint} (HTTP {code}); check the name, or set HF_TOKEN if it is gated")
            }
            ureq::Error::StatusCode(code) => anyhow!("{endpoint} answered with HTTP {code}; try again later"),
            ureq::Error::Io(error) => anyhow!("cannot reach {endpoint}: {error}"),
            error => anyhow!("cannot reach {endpoint}: {error}"),
        })
    }
}

/// The token that `hf auth login` or the environment gives.
fn token() -> Option<String> {
    let stored = || {
        let path = dirs::from_env("HF_TOKEN_PATH").or_else(|| Some(dirs::hugging_face().ok()?.join("token")))?;
        fs::read_to_string(path).ok()
    };
    env::var("HF_TOKEN").ok().or_else(stored).map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}

/// Commits and checksums become file names, so nothing else may pass for one.
fn is_checksum(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
