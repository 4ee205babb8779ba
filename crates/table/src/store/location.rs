//! Where a store is, as `--store` names it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use weirgate_api::Error;

use crate::Result;

#[derive(Clone, Debug)]
pub enum Location {
    /// An absolute path.
    Folder(PathBuf),
    S3 {
        bucket: String,
        prefix: String,
    },
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal = || Error::invalid("give the path of a folder, or s3://BUCKET/PREFIX");
        let Some((scheme, rest)) = text.split_once("://") else {
            return Self::folder(text.into()).filter(|_| !text.to_lowercase().starts_with("s3:")).ok_or_else(refusal);
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_name = !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
        let prefix = Key::parse(prefix).ok().filter(|_| scheme == "s3" && is_name).ok_or_else(refusal)?;
        Ok(Self::S3 { bucket: bucket.into(), prefix: prefix.into() })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } => f.write_str(format!("s3://{bucket}/{prefix}").trim_end_matches('/')),
        }
    }
}

impl Location {
    /// It need not exist yet. A key can have no `..`, so as much as does exist is resolved.
    pub fn folder(path: PathBuf) -> Option<Self> {
        let path = std::path::absolute(path).ok()?;
        let (there, resolved) = path.ancestors().find_map(|part| Some((part, part.canonicalize().ok()?)))?;
        Some(Self::Folder(resolved.components().chain(path.strip_prefix(there).ok()?.components()).collect()))
    }

    /// Gives the key of its root too. S3's address and keys come from the `AWS_` variables.
    pub(super) fn connect(&self) -> Result<(Arc<dyn ObjectStore>, Key)> {
        let unusable = |cause: &dyn fmt::Display| Error::invalid(format!("{self} cannot be a store: {cause}"));
        let (bucket, prefix) = match self {
            Self::S3 { bucket, prefix } => (bucket, Key::parse(prefix).map_err(|error| unusable(&error))?),
            Self::Folder(path) => {
                let root = Key::from_absolute_path(path).map_err(|error| unusable(&error))?;
                return Ok((Arc::new(LocalFileSystem::new().with_fsync(true)), root));
            }
        };
        #[allow(deprecated, reason = "the other provider is a large C library, and slow to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // Callers try again themselves, say why meanwhile, and allow each call time by its size.
        let retry = RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
        // Files are deleted one at a time anyway, and not every store has the call for many.
        let mut s3 =
            AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).with_disable_bulk_delete(true);
        let has_profile = std::env::var_os("AWS_PROFILE").is_some_and(|profile| !profile.is_empty());
        if has_profile && s3.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_none() {
            let advice = r#"give its keys with: eval "$(aws configure export-credentials --format env)", or unset it"#;
            return Err(unusable(&format_args!("AWS_PROFILE is set, but weirgate reads no profiles; {advice}")));
        }
        s3 = s3.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "10m");
        for endpoint in
            [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint].map(|key| s3.get_config_value(&key))
        {
            match endpoint.as_deref().map(reqwest::Url::parse) {
                None => {}
                Some(Ok(url)) if url.scheme() == "https" => {}
                Some(Ok(url)) if url.scheme() == "http" => s3 = s3.with_allow_http(true),
                _ => return Err(unusable(&"AWS_ENDPOINT_URL must be such as https://HOST:PORT")),
            }
        }
        Ok((Arc::new(s3.build().map_err(|error| unusable(&error))?), prefix))
    }
}
