//! Every field of the pod spec. `docs/reference/pod-spec.md` is made from this table.

use super::When::{Is, IsNot, Keys, NotEmpty, Set, Unless};
use super::{ApiType, Names, Severity, Unsupported, When};
use crate::field::Field;

const LINUX_ONLY: &str = "mesolet runs Linux containers only";
const NO_CLAIMS: &str = "claims need an API server; use a hostPath or an emptyDir";
const NO_DEVICES: &str = "mesolet assigns no devices";
const NO_TOKEN: &str = "with no API server the pod gets no token";

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

const fn refused(fields: Names, when: When, reason: &'static str) -> Unsupported {
    Unsupported { fields, severity: Severity::Refused, when, reason, manifests_only: false }
}

const fn warned(fields: Names, when: When, reason: &'static str) -> Unsupported {
    Unsupported { fields, severity: Severity::Warned, when, reason, manifests_only: false }
}

/// A type whose own fields are all supported, unless [`ApiType::except`] adds others.
const fn supported(name: &'static str, supported: Names, nested: &'static [(&str, &ApiType)]) -> ApiType {
    ApiType { name, supported, nested, exceptions: &[] }
}

impl ApiType {
    const fn except(self, exceptions: &'static [Unsupported]) -> Self {
        Self { exceptions, ..self }
    }
}

fn is_device(resource: &str) -> bool {
    ["nvidia.com/", "amd.com/gpu", "gpu.intel.com/"].iter().any(|prefix| resource.starts_with(prefix))
}

fn is_medium(medium: &Field) -> bool {
    let page_size = medium.text().strip_prefix("HugePages-");
    matches!(medium.text(), "Memory" | "HugePages")
        || page_size.is_some_and(|size| size.parse::<crate::Bytes>().is_ok())
}

fn has_no_prefix(capabilities: &Field) -> bool {
    capabilities.items().all(|name| !name.text().to_uppercase().starts_with("CAP_"))
}

fn is_address(field: &Field) -> bool {
    field.text().parse::<std::net::IpAddr>().is_ok()
}

pub(super) static POD_SPEC: ApiType = ApiType {
    name: "PodSpec",
    supported: "activeDeadlineSeconds dnsPolicy enableServiceLinks hostIPC hostNetwork hostPID hostUsers hostname \
                hostnameOverride nodeName \
                nodeSelector overhead priority restartPolicy runtimeClassName \
                serviceAccount setHostnameAsFQDN shareProcessNamespace \
                subdomain terminationGracePeriodSeconds",
    nested: &[
        ("containers", &CONTAINER),
        ("initContainers", &CONTAINER),
        ("volumes", &VOLUME),
        ("resources", &RESOURCES),
        ("securityContext", &POD_SECURITY),
        ("dnsConfig", &DNS),
        ("hostAliases", &HOST_ALIAS),
        ("imagePullSecrets", &REFERENCE),
        ("os", &OS),
        ("affinity", &AFFINITY),
        ("tolerations", &TOLERATION),
        ("topologySpreadConstraints", &SPREAD),
    ],
    exceptions: &[
        refused("ephemeralContainers", Set, "only an API server can add one to a pod").in_manifests(),
        refused("resourceClaims", Set, NO_DEVICES),
        refused("schedulingGates", Set, "with no API server nothing could lift the gate").in_manifests(),
        warned("serviceAccountName", IsNot(&["default"]), NO_TOKEN).in_manifests(),
        warned("automountServiceAccountToken", Is("true"), NO_TOKEN).in_manifests(),
        warned("readinessGates", Set, "with no API server nothing sets the condition, so the pod never becomes Ready")
            .in_manifests(),
        warned(
            "priorityClassName",
            IsNot(&["system-node-critical", "system-cluster-critical"]),
            "with no API server the class has no value; set priority",
        )
        .in_manifests(),
        warned("preemptionPolicy", IsNot(&["Never"]), "no pod is preempted").in_manifests(),
        warned("schedulerName", IsNot(&["default-scheduler"]), "mesolet places every pod that it is given")
            .in_manifests(),
    ],
};

static CONTAINER: ApiType = ApiType {
    name: "Container",
    supported: "args command image imagePullPolicy name restartPolicy stdin stdinOnce terminationMessagePath \
                terminationMessagePolicy tty workingDir",
    nested: &[
        ("env", &VARIABLE),
        ("envFrom", &VARIABLES),
        ("ports", &PORT),
        ("resources", &RESOURCES),
        ("volumeMounts", &MOUNT),
        ("securityContext", &SECURITY),
        ("lifecycle", &LIFECYCLE),
        ("livenessProbe", &PROBE),
        ("readinessProbe", &PROBE),
        ("startupProbe", &PROBE),
        ("restartPolicyRules", &RESTART_RULE),
    ],
    exceptions: &[
        refused("volumeDevices", Set, NO_DEVICES),
        warned("resizePolicy", Set, "with no API server a change of resources replaces the pod").in_manifests(),
    ],
};

static RESTART_RULE: ApiType = supported("ContainerRestartRule", "action", &[("exitCodes", &EXIT_CODES)]);
static EXIT_CODES: ApiType = supported("ContainerRestartRuleOnExitCodes", "operator values", &[]);

static VARIABLE: ApiType = supported("EnvVar", "name value", &[("valueFrom", &VARIABLE_SOURCE)]);

static VARIABLE_SOURCE: ApiType = ApiType {
    name: "EnvVarSource",
    supported: "",
    nested: &[
        ("configMapKeyRef", &KEY),
        ("secretKeyRef", &KEY),
        ("fieldRef", &POD_FIELD),
        ("resourceFieldRef", &RESOURCE_FIELD),
        ("fileKeyRef", &FILE_KEY),
    ],
    exceptions: &[],
};

static FILE_KEY: ApiType = supported("FileKeySelector", "key optional path volumeName", &[]);
static KEY: ApiType = supported("KeySelector", "key name optional", &[]);
static POD_FIELD: ApiType = supported("ObjectFieldSelector", "apiVersion fieldPath", &[]);
static RESOURCE_FIELD: ApiType = supported("ResourceFieldSelector", "containerName divisor resource", &[]);
static VARIABLES: ApiType =
    supported("EnvFromSource", "prefix", &[("configMapRef", &WHOLE_OBJECT), ("secretRef", &WHOLE_OBJECT)]);
static WHOLE_OBJECT: ApiType = supported("EnvSource", "name optional", &[]);

static PORT: ApiType = supported("ContainerPort", "containerPort hostPort name protocol", &[]).except(&[refused(
    "hostIP",
    Unless("an IP address", is_address),
    "a port is bound to an IP address, not to a name",
)]);

static RESOURCES: ApiType = supported("ResourceRequirements", "", &[]).except(&[
    refused("limits requests", Keys("the GPUs of NVIDIA, AMD and Intel", is_device), "mesolet runs no device plugins"),
    refused("claims", Set, NO_DEVICES),
]);

static MOUNT: ApiType =
    supported("VolumeMount", "mountPath mountPropagation name readOnly recursiveReadOnly subPath subPathExpr", &[]);

static SECURITY: ApiType = ApiType {
    name: "SecurityContext",
    supported: "allowPrivilegeEscalation privileged procMount readOnlyRootFilesystem runAsGroup runAsNonRoot runAsUser",
    nested: &[
        ("capabilities", &CAPABILITIES),
        ("seLinuxOptions", &SELINUX),
        ("seccompProfile", &PROFILE),
        ("appArmorProfile", &PROFILE),
    ],
    exceptions: &[warned("windowsOptions", NotEmpty, LINUX_ONLY)],
};

static CAPABILITIES: ApiType = supported("Capabilities", "drop", &[]).except(&[warned(
    "add",
    Unless("no name starts with `CAP_`", has_no_prefix),
    "as in Kubernetes, a name that starts with CAP_ grants nothing; write NET_ADMIN for CAP_NET_ADMIN",
)]);
static SELINUX: ApiType = supported("SELinuxOptions", "level role type user", &[]);
static PROFILE: ApiType = supported("Profile", "localhostProfile type", &[]);

static LIFECYCLE: ApiType = ApiType {
    exceptions: &[refused("stopSignal", Set, "a container gets the stop signal of its image")],
    ..supported("Lifecycle", "", &[("postStart", &HOOK), ("preStop", &HOOK)])
};

static HOOK: ApiType = supported("LifecycleHandler", "", &[("exec", &EXEC), ("httpGet", &HTTP_GET), ("sleep", &SLEEP)])
    .except(&[warned("tcpSocket", Set, "such a hook counts as failed, as in Kubernetes")]);

static PROBE: ApiType = supported(
    "Probe",
    "failureThreshold initialDelaySeconds periodSeconds successThreshold terminationGracePeriodSeconds \
     timeoutSeconds",
    &[("exec", &EXEC), ("httpGet", &HTTP_GET), ("tcpSocket", &TCP), ("grpc", &GRPC)],
);
static EXEC: ApiType = supported("ExecAction", "command", &[]);
static HTTP_GET: ApiType = supported("HTTPGetAction", "host path port scheme", &[("httpHeaders", &PAIR)]);
static PAIR: ApiType = supported("Name and value", "name value", &[]);
static SLEEP: ApiType = supported("SleepAction", "seconds", &[]);
static TCP: ApiType = supported("TCPSocketAction", "host port", &[]);
static GRPC: ApiType = supported("GRPCAction", "port service", &[]);

static VOLUME: ApiType = ApiType {
    name: "Volume",
    supported: "name",
    nested: &[
        ("emptyDir", &EMPTY_DIR),
        ("hostPath", &HOST_PATH),
        ("configMap", &CONFIG_MAP),
        ("secret", &SECRET),
        ("downwardAPI", &DOWNWARD),
        ("projected", &PROJECTED),
    ],
    exceptions: &[
        refused("persistentVolumeClaim ephemeral", Set, NO_CLAIMS).in_manifests(),
        refused("csi flexVolume", Set, "mesolet runs no storage drivers"),
        refused("nfs iscsi fc", Set, "mount it on the machine, and use a hostPath"),
        refused("image", Set, "mesolet mounts no images"),
        refused(
            "awsElasticBlockStore azureDisk azureFile cephfs cinder flocker gcePersistentDisk gitRepo glusterfs \
             photonPersistentDisk portworxVolume quobyte rbd scaleIO storageos vsphereVolume",
            Set,
            "Kubernetes has retired this kind of volume",
        ),
    ],
};

static EMPTY_DIR: ApiType = ApiType {
    exceptions: &[refused(
        "medium",
        Unless("`Memory`, `HugePages` or `HugePages-SIZE`", is_medium),
        "the only other medium is disk, which is the default",
    )
    .in_manifests()],
    ..supported("EmptyDirVolumeSource", "sizeLimit", &[])
};

static HOST_PATH: ApiType = supported("HostPathVolumeSource", "type", &[]).except(&[refused(
    "path",
    Unless("absolute", |path| path.text().starts_with('/')),
    "it would start from the node's root, not from the manifest; write the whole path",
)
.in_manifests()]);

static CONFIG_MAP: ApiType = supported("ConfigMapVolumeSource", "defaultMode name optional", &[("items", &ITEM)]);
static SECRET: ApiType = supported("SecretVolumeSource", "defaultMode optional secretName", &[("items", &ITEM)]);
static ITEM: ApiType = supported("KeyToPath", "key mode path", &[]);
static DOWNWARD: ApiType = supported("DownwardAPIVolumeSource", "defaultMode", &[("items", &DOWNWARD_FILE)]);
static DOWNWARD_FILE: ApiType =
    supported("DownwardAPIVolumeFile", "mode path", &[("fieldRef", &POD_FIELD), ("resourceFieldRef", &RESOURCE_FIELD)]);
static PROJECTED: ApiType = supported("ProjectedVolumeSource", "defaultMode", &[("sources", &PROJECTION)]);

static PROJECTION: ApiType = ApiType {
    name: "VolumeProjection",
    supported: "",
    nested: &[("configMap", &OBJECT_PROJECTION), ("secret", &OBJECT_PROJECTION), ("downwardAPI", &DOWNWARD_PROJECTION)],
    exceptions: &[
        refused("serviceAccountToken", Set, "only an API server can supply it").in_manifests(),
        refused(
            "clusterTrustBundle podCertificate",
            Set,
            "mesolet reads no trust bundles and requests no pod certificates",
        ),
    ],
};

static OBJECT_PROJECTION: ApiType = supported("ObjectProjection", "name optional", &[("items", &ITEM)]);
static DOWNWARD_PROJECTION: ApiType = supported("DownwardAPIProjection", "", &[("items", &DOWNWARD_FILE)]);

static POD_SECURITY: ApiType = ApiType {
    name: "PodSecurityContext",
    supported: "fsGroup fsGroupChangePolicy runAsGroup runAsNonRoot runAsUser seLinuxChangePolicy \
                supplementalGroups supplementalGroupsPolicy",
    nested: &[
        ("sysctls", &PAIR),
        ("seLinuxOptions", &SELINUX),
        ("seccompProfile", &PROFILE),
        ("appArmorProfile", &PROFILE),
    ],
    exceptions: &[warned("windowsOptions", NotEmpty, LINUX_ONLY)],
};

static DNS: ApiType = supported("PodDNSConfig", "nameservers searches", &[("options", &PAIR)]);
static HOST_ALIAS: ApiType = supported("HostAlias", "hostnames ip", &[]);
static REFERENCE: ApiType = supported("LocalObjectReference", "name", &[]);

static OS: ApiType = supported("PodOS", "", &[]).except(&[refused("name", IsNot(&["linux"]), LINUX_ONLY)]);

static AFFINITY: ApiType = supported(
    "Affinity",
    "",
    &[("nodeAffinity", &NODE_AFFINITY), ("podAffinity", &POD_AFFINITY), ("podAntiAffinity", &POD_AFFINITY)],
);

static NODE_AFFINITY: ApiType =
    supported("NodeAffinity", "", &[(REQUIRED, &NODE_SELECTOR), (PREFERRED, &PREFERRED_NODES)]);
static PREFERRED_NODES: ApiType = supported("PreferredSchedulingTerm", "weight", &[("preference", &NODE_TERM)]);
static NODE_SELECTOR: ApiType = supported("NodeSelector", "", &[("nodeSelectorTerms", &NODE_TERM)]);
static NODE_TERM: ApiType =
    supported("NodeSelectorTerm", "", &[("matchExpressions", &REQUIREMENT), ("matchFields", &REQUIREMENT)]);
static REQUIREMENT: ApiType = supported("SelectorRequirement", "key operator values", &[]);
static POD_AFFINITY: ApiType = supported("PodAffinity", "", &[(REQUIRED, &POD_TERM), (PREFERRED, &PREFERRED_PODS)]);
static PREFERRED_PODS: ApiType = supported("WeightedPodAffinityTerm", "weight", &[("podAffinityTerm", &POD_TERM)]);
static POD_TERM: ApiType = supported(
    "PodAffinityTerm",
    "matchLabelKeys mismatchLabelKeys namespaces topologyKey",
    &[("labelSelector", &SELECTOR), ("namespaceSelector", &SELECTOR)],
);
static SELECTOR: ApiType = supported("LabelSelector", "matchLabels", &[("matchExpressions", &REQUIREMENT)]);
static SPREAD: ApiType = supported(
    "TopologySpreadConstraint",
    "matchLabelKeys maxSkew minDomains nodeAffinityPolicy nodeTaintsPolicy topologyKey whenUnsatisfiable",
    &[("labelSelector", &SELECTOR)],
);
static TOLERATION: ApiType = supported("Toleration", "effect key operator tolerationSeconds value", &[]);
