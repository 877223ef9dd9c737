//! A container's environment, and the `$(VAR)` references to it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, EnvVarSource, FileKeySelector, Service};
use mesolet_pod::PodExt;

use super::SpecError;
use super::env_file::EnvFiles;
use crate::downward;
use crate::objects::ObjectKind;
use crate::pod_context::PodContext;
use crate::volumes::MountedVolumes;

/// More than Linux passes to a program by default.
const MAX_BYTES: usize = 4 << 20;
/// Variables that refer to each other can double in length at each step. Linux passes no string this long to a program.
const MAX_EXPANDED_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Environment {
    variables: BTreeMap<String, String>,
    size: usize,
}

impl Environment {
    pub(super) fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    pub(super) fn into_pairs(self) -> Vec<(String, String)> {
        self.variables.into_iter().collect()
    }

    fn set(&mut self, name: String, value: Vec<u8>) -> Result<(), SpecError> {
        let value = String::from_utf8(value).ok().filter(|value| !value.contains('\0'));
        let Some(value) = value else { return Err(SpecError::BinaryVariable(name)) };
        self.size += name.len() + value.len();
        if self.size > MAX_BYTES {
            return Err(SpecError::EnvironmentTooLarge { limit: MAX_BYTES, variable: name });
        }
        self.variables.insert(name, value);
        Ok(())
    }
}

pub(super) async fn build(
    context: &PodContext<'_>,
    container: &Container,
    volumes: &MountedVolumes,
) -> Result<Environment, SpecError> {
    let mut env = Environment::default();
    for service in context.objects.services().await? {
        service_variables(&service).into_iter().try_for_each(|(name, value)| env.set(name, value.into_bytes()))?;
    }
    for source in container.env_from.iter().flatten() {
        let prefix = source.prefix.as_deref().unwrap_or_default();
        let (kind, name, optional) = match (&source.config_map_ref, &source.secret_ref) {
            (Some(map), _) => (ObjectKind::ConfigMapText, &map.name, map.optional),
            (_, Some(secret)) => (ObjectKind::Secret, &secret.name, secret.optional),
            _ => continue,
        };
        for (key, value) in kind.read(context.objects, name, optional).await? {
            env.set(format!("{prefix}{key}"), value)?;
        }
    }
    let mut files = EnvFiles::new(container);
    for variable in container.env.iter().flatten() {
        let value = match (variable.value.as_deref().unwrap_or_default(), &variable.value_from) {
            ("", Some(EnvVarSource { file_key_ref: Some(file), .. })) => {
                read_file_key(&mut files, file, container, volumes).await?
            }
            ("", Some(source)) => read_value_from(context, container, source).await?,
            (text, _) => Some(expand(text, |name| env.get(name))?.into_bytes()),
        };
        if let Some(value) = value {
            env.set(variable.name.clone(), value)?;
        }
    }
    Ok(env)
}

/// `None` if the reference is optional and its object or key is missing.
async fn read_value_from(
    context: &PodContext<'_>,
    container: &Container,
    source: &EnvVarSource,
) -> Result<Option<Vec<u8>>, SpecError> {
    let (kind, name, key, optional) = if let Some(map) = &source.config_map_key_ref {
        (ObjectKind::ConfigMapText, &map.name, &map.key, map.optional)
    } else if let Some(secret) = &source.secret_key_ref {
        (ObjectKind::Secret, &secret.name, &secret.key, secret.optional)
    } else {
        let value = downward::value(context, Some(container), &source.field_ref, &source.resource_field_ref)?;
        return Ok(Some(value.into_bytes()));
    };
    match kind.read(context.objects, name, optional).await?.remove(key) {
        None if optional != Some(true) => {
            let namespace = context.pod.full_name().namespace;
            Err(SpecError::MissingKey { key: key.clone(), kind, namespace, name: name.clone() })
        }
        value => Ok(value),
    }
}

/// `None` if the reference is optional and its file or key is missing.
async fn read_file_key(
    files: &mut EnvFiles,
    file: &FileKeySelector,
    container: &Container,
    volumes: &MountedVolumes,
) -> Result<Option<Vec<u8>>, SpecError> {
    let FileKeySelector { key, optional, path, volume_name } = file.clone();
    let Some(volume) = volumes.get(&volume_name) else {
        return Err(SpecError::UnknownVolume { volume: volume_name, container: container.name.clone() });
    };
    match files.get(&volume.path, &path, &key).await {
        Err(cause) => Err(SpecError::EnvFile { path, cause }),
        Ok(None) if optional != Some(true) => Err(SpecError::MissingFileKey { key, path }),
        Ok(value) => Ok(value),
    }
}

/// The variables that give a Service's address, including those in the format of Docker's links.
fn service_variables(service: &Service) -> Vec<(String, String)> {
    let to_env_name = |name: &str| name.to_uppercase().replace('-', "_");
    let (name, spec) = (to_env_name(service.metadata.name.as_deref().unwrap_or_default()), service.spec.as_ref());
    let Some(ip) = spec.and_then(|spec| spec.cluster_ip.as_deref()).filter(|ip| !matches!(*ip, "" | "None")) else {
        return Vec::new();
    };
    let host = if ip.contains(':') { format!("[{ip}]") } else { ip.to_owned() };
    let mut variables = vec![(format!("{name}_SERVICE_HOST"), ip.to_owned())];
    for (index, port) in spec.iter().flat_map(|spec| spec.ports.iter().flatten()).enumerate() {
        let (number, protocol) = (port.port.to_string(), port.protocol.as_deref().unwrap_or("TCP"));
        let (url, link) =
            (format!("{}://{host}:{number}", protocol.to_lowercase()), format!("{name}_PORT_{number}_{protocol}"));
        if index == 0 {
            variables.extend([(format!("{name}_SERVICE_PORT"), number.clone()), (format!("{name}_PORT"), url.clone())]);
        }
        let port_name = port.name.as_deref().filter(|port| !port.is_empty());
        variables.extend(port_name.map(|port| (format!("{name}_SERVICE_PORT_{}", to_env_name(port)), number.clone())));
        variables.extend([
            (format!("{link}_PROTO"), protocol.to_lowercase()),
            (format!("{link}_PORT"), number),
            (format!("{link}_ADDR"), ip.to_owned()),
            (link, url),
        ]);
    }
    variables
}

/// Expands `$(VAR)`. `$$` becomes `$`. An unknown or unclosed reference is left unchanged.
pub(super) fn expand<'a>(text: &str, mut lookup: impl FnMut(&str) -> Option<&'a str>) -> Result<String, SpecError> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before);
        if let Some((name, after)) = after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            match lookup(name) {
                Some(value) => expanded.push_str(value),
                None => expanded.extend(["$(", name, ")"]),
            }
            rest = after;
        } else {
            expanded.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
        if expanded.len() > MAX_EXPANDED_BYTES {
            return Err(SpecError::ExpansionTooLarge { limit: MAX_EXPANDED_BYTES });
        }
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Fixture;

    async fn environment(container: &str) -> Result<Vec<String>, SpecError> {
        let objects = "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: c}, data: {A: '$(B)', B: b}, binaryData: {X: aGk=}}\n\
                       ---\n{apiVersion: v1, kind: Secret, metadata: {name: s}, data: {text: aGk=, binary: /wA=}}";
        let pod =
            format!("metadata: {{name: p}}\nspec: {{containers: [{{name: m, image: i, {container}}}]}}\n{objects}");
        let fixture = Fixture::new(&pod, &[]);
        let env = build(&fixture.context(), &fixture.bundle.pod().containers()[0], &MountedVolumes::default()).await?;
        Ok(env.into_pairs().into_iter().map(|(name, value)| format!("{name}={value}")).collect())
    }

    #[tokio::test]
    async fn later_variables_see_and_replace_earlier_ones() {
        let env = environment(
            "envFrom: [{configMapRef: {name: c}}, {secretRef: {name: absent, optional: true}}],
             env: [{name: B, value: '$(B)$(C)'}, {name: C, valueFrom: {secretKeyRef: {name: s, key: text}}},
                   {name: A, valueFrom: {configMapKeyRef: {name: c, key: X, optional: true}}}]",
        );
        assert_eq!(env.await.unwrap(), ["A=$(B)", "B=b$(C)", "C=hi"]);
    }

    #[tokio::test]
    async fn an_error_names_the_missing_object_or_key_or_the_binary_variable() {
        for (container, error) in [
            ("envFrom: [{configMapRef: {name: late}}]", "configmap \"late\" not found"),
            (
                "env: [{name: A, valueFrom: {secretKeyRef: {name: s, key: k}}}]",
                "couldn't find key k in Secret default/s",
            ),
            ("envFrom: [{secretRef: {name: s}}]", "environment variable binary is not UTF-8 text; mount it as a file"),
        ] {
            assert_eq!(environment(container).await.unwrap_err().to_string(), error);
        }
    }

    #[test]
    fn references_escapes_and_malformed_input_expand_as_upstream() {
        let lookup =
            |name: &str| [("A", "one"), ("EMPTY", ""), ("REF", "$(A)")].iter().find(|v| v.0 == name).map(|v| v.1);
        for (text, expanded) in [
            ("$(A)-$(LATER)", "one-$(LATER)"),
            ("$$(A) $$$(A) $$$$ $$", "$(A) $one $$ $"),
            ("$A ${A} $() $(A", "$A ${A} $() $(A"),
            ("[$(EMPTY)]$", "[]$"),
            ("$(REF) $(A$(A)) é$é", "$(A) $(A$(A)) é$é"),
        ] {
            assert_eq!(expand(text, lookup).unwrap(), expanded);
        }
    }

    #[test]
    fn a_value_cannot_grow_without_bound() {
        let long = "x".repeat(MAX_EXPANDED_BYTES / 2 + 1);
        assert!(expand("$(A)$(A)", |_| Some(&long)).is_err());
    }
}
