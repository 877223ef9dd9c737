//! Every field of the pod spec. `docs/pod-spec.md` is made from this table.

use super::When::{Is, IsNot, Keys, NotEmpty, Set, Unless};
use super::{Exception, Section, Verdict, When};
use crate::FieldPath;
use crate::field::Field;

const ALPHA: &str = "it is an alpha feature, which Kubernetes 1.34 also has turned off";
const LINUX_ONLY: &str = "mesolet runs Linux containers only";
const NO_CLAIMS: &str = "claims need an API server; use a hostPath or an emptyDir";
const NO_DEVICES: &str = "mesolet assigns no devices";
const NO_TOKEN: &str = "with no API server the pod gets no token";

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

const fn refused(fields: &'static [&'static str], when: When, reason: &'static str) -> Exception {
    Exception { fields, verdict: Verdict::Refused, when, reason, manifests_only: false }
}

const fn warned(fields: &'static [&'static str], when: When, reason: &'static str) -> Exception {
    Exception { fields, verdict: Verdict::Warned, when, reason, manifests_only: false }
}

/// A type with no exceptions of its own.
const fn whole(
    name: &'static str,
    carried_out: &'static [&'static str],
    nested: &'static [(&'static str, &'static Section)],
) -> Section {
    Section { name, carried_out, nested, exceptions: &[] }
}

fn makes_sidecar(policy: &Field) -> bool {
    policy.text() == "Always" && policy.path().starts_with(&FieldPath::of(&["spec", "initContainers"]))
}

fn is_device(resource: &str) -> bool {
    resource.starts_with("hugepages-") || resource.starts_with("nvidia.com/") || resource.to_lowercase().contains("gpu")
}

fn has_no_prefix(capabilities: &Field) -> bool {
    capabilities.items().all(|name| !name.text().to_uppercase().starts_with("CAP_"))
}

fn is_address(field: &Field) -> bool {
    field.text().parse::<std::net::IpAddr>().is_ok()
}

pub(super) static POD_SPEC: Section = Section {
    name: "PodSpec",
    carried_out: &[
        "activeDeadlineSeconds",
        "dnsPolicy",
        "enableServiceLinks",
        "hostIPC",
        "hostNetwork",
        "hostPID",
        "hostname",
        "nodeName",
        "nodeSelector",
        "overhead",
        "priority",
        "restartPolicy",
        "serviceAccount",
        "setHostnameAsFQDN",
        "shareProcessNamespace",
        "subdomain",
        "terminationGracePeriodSeconds",
    ],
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
        refused(&["ephemeralContainers"], Set, "only an API server can add one to a pod").in_manifests(),
        refused(&["hostUsers"], Is("false"), "mesolet makes no user namespaces"),
        refused(&["runtimeClassName"], Set, "every pod gets the runtime's default handler"),
        refused(&["resourceClaims"], Set, NO_DEVICES),
        refused(&["schedulingGates"], Set, "with no API server nothing could lift the gate").in_manifests(),
        refused(&["hostnameOverride"], Set, ALPHA),
        warned(&["serviceAccountName"], IsNot(&["default"]), NO_TOKEN).in_manifests(),
        warned(&["automountServiceAccountToken"], Is("true"), NO_TOKEN).in_manifests(),
        warned(
            &["readinessGates"],
            Set,
            "with no API server nothing sets the condition, so the pod never becomes Ready",
        )
        .in_manifests(),
        warned(
            &["priorityClassName"],
            IsNot(&["system-node-critical", "system-cluster-critical"]),
            "with no API server the class has no value; set priority",
        )
        .in_manifests(),
        warned(&["preemptionPolicy"], IsNot(&["Never"]), "no pod is preempted").in_manifests(),
        warned(&["schedulerName"], IsNot(&["default-scheduler"]), "mesolet places every pod that it is given")
            .in_manifests(),
    ],
};

static CONTAINER: Section = Section {
    name: "Container",
    carried_out: &[
        "args",
        "command",
        "image",
        "imagePullPolicy",
        "name",
        "stdin",
        "stdinOnce",
        "terminationMessagePath",
        "terminationMessagePolicy",
        "tty",
        "workingDir",
    ],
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
    ],
    exceptions: &[
        refused(&["volumeDevices"], Set, NO_DEVICES),
        refused(&["restartPolicyRules"], Set, ALPHA),
        warned(
            &["restartPolicy"],
            Unless("`Always` on an init container", makes_sidecar),
            "Kubernetes 1.34 also goes by the pod's restartPolicy",
        ),
        warned(&["resizePolicy"], Set, "a task cannot grow, so a change of resources replaces the pod"),
    ],
};

static VARIABLE: Section = whole("EnvVar", &["name", "value"], &[("valueFrom", &VARIABLE_SOURCE)]);

static VARIABLE_SOURCE: Section = Section {
    name: "EnvVarSource",
    carried_out: &[],
    nested: &[
        ("configMapKeyRef", &KEY),
        ("secretKeyRef", &KEY),
        ("fieldRef", &POD_FIELD),
        ("resourceFieldRef", &RESOURCE_FIELD),
    ],
    exceptions: &[refused(&["fileKeyRef"], Set, ALPHA)],
};

static KEY: Section = whole("KeySelector", &["key", "name", "optional"], &[]);
static POD_FIELD: Section = whole("ObjectFieldSelector", &["apiVersion", "fieldPath"], &[]);
static RESOURCE_FIELD: Section = whole("ResourceFieldSelector", &["containerName", "divisor", "resource"], &[]);
static VARIABLES: Section =
    whole("EnvFromSource", &["prefix"], &[("configMapRef", &WHOLE_OBJECT), ("secretRef", &WHOLE_OBJECT)]);
static WHOLE_OBJECT: Section = whole("EnvSource", &["name", "optional"], &[]);

static PORT: Section = Section {
    name: "ContainerPort",
    carried_out: &["containerPort", "hostPort", "name", "protocol"],
    nested: &[],
    exceptions: &[refused(
        &["hostIP"],
        Unless("an IP address", is_address),
        "a port is bound to an IP address, not to a name",
    )],
};

static RESOURCES: Section = Section {
    name: "ResourceRequirements",
    carried_out: &[],
    nested: &[],
    exceptions: &[
        refused(
            &["limits", "requests"],
            Keys("GPUs and huge pages", is_device),
            "a Mesos scalar counts them, but assigns none",
        ),
        refused(&["claims"], Set, NO_DEVICES),
    ],
};

static MOUNT: Section = Section {
    name: "VolumeMount",
    carried_out: &["mountPath", "mountPropagation", "name", "readOnly", "subPath", "subPathExpr"],
    nested: &[],
    exceptions: &[refused(
        &["recursiveReadOnly"],
        Is("Enabled"),
        "mounts below a read-only one stay writable; IfPossible accepts that",
    )],
};

static SECURITY: Section = Section {
    name: "SecurityContext",
    carried_out: &[
        "allowPrivilegeEscalation",
        "privileged",
        "readOnlyRootFilesystem",
        "runAsGroup",
        "runAsNonRoot",
        "runAsUser",
    ],
    nested: &[("capabilities", &CAPABILITIES), ("seccompProfile", &PROFILE), ("appArmorProfile", &PROFILE)],
    exceptions: &[
        refused(&["procMount"], Is("Unmasked"), "it needs a user namespace, and mesolet makes none"),
        refused(&["seLinuxOptions"], NotEmpty, "mesolet sets no SELinux labels"),
        warned(&["windowsOptions"], NotEmpty, LINUX_ONLY),
    ],
};

static CAPABILITIES: Section = Section {
    name: "Capabilities",
    carried_out: &["drop"],
    nested: &[],
    exceptions: &[warned(
        &["add"],
        Unless("no name starts with `CAP_`", has_no_prefix),
        "as in Kubernetes, a name that starts with CAP_ grants nothing; write NET_ADMIN for CAP_NET_ADMIN",
    )],
};
static PROFILE: Section = whole("Profile", &["localhostProfile", "type"], &[]);

static LIFECYCLE: Section = Section {
    name: "Lifecycle",
    carried_out: &[],
    nested: &[("postStart", &HOOK), ("preStop", &HOOK)],
    exceptions: &[refused(&["stopSignal"], Set, ALPHA)],
};

static HOOK: Section = Section {
    name: "LifecycleHandler",
    carried_out: &[],
    nested: &[("exec", &EXEC), ("httpGet", &HTTP_GET), ("sleep", &SLEEP)],
    exceptions: &[warned(&["tcpSocket"], Set, "such a hook counts as failed, as in Kubernetes")],
};

static PROBE: Section = whole(
    "Probe",
    &[
        "failureThreshold",
        "initialDelaySeconds",
        "periodSeconds",
        "successThreshold",
        "terminationGracePeriodSeconds",
        "timeoutSeconds",
    ],
    &[("exec", &EXEC), ("httpGet", &HTTP_GET), ("tcpSocket", &TCP), ("grpc", &GRPC)],
);
static EXEC: Section = whole("ExecAction", &["command"], &[]);
static HTTP_GET: Section = whole("HTTPGetAction", &["host", "path", "port", "scheme"], &[("httpHeaders", &PAIR)]);
static PAIR: Section = whole("Name and value", &["name", "value"], &[]);
static SLEEP: Section = whole("SleepAction", &["seconds"], &[]);
static TCP: Section = whole("TCPSocketAction", &["host", "port"], &[]);
static GRPC: Section = whole("GRPCAction", &["port", "service"], &[]);

static VOLUME: Section = Section {
    name: "Volume",
    carried_out: &["name"],
    nested: &[
        ("emptyDir", &EMPTY_DIR),
        ("hostPath", &HOST_PATH),
        ("configMap", &CONFIG_MAP),
        ("secret", &SECRET),
        ("downwardAPI", &DOWNWARD),
        ("projected", &PROJECTED),
    ],
    exceptions: &[
        refused(&["persistentVolumeClaim", "ephemeral"], Set, NO_CLAIMS).in_manifests(),
        refused(&["csi", "flexVolume"], Set, "mesolet runs no storage drivers"),
        refused(&["nfs", "iscsi", "fc"], Set, "mount it on the machine, and use a hostPath"),
        refused(&["image"], Set, "mesolet mounts no images"),
        refused(
            &[
                "awsElasticBlockStore",
                "azureDisk",
                "azureFile",
                "cephfs",
                "cinder",
                "flocker",
                "gcePersistentDisk",
                "gitRepo",
                "glusterfs",
                "photonPersistentDisk",
                "portworxVolume",
                "quobyte",
                "rbd",
                "scaleIO",
                "storageos",
                "vsphereVolume",
            ],
            Set,
            "Kubernetes has retired this kind of volume",
        ),
    ],
};

static EMPTY_DIR: Section = Section {
    name: "EmptyDirVolumeSource",
    carried_out: &["sizeLimit"],
    nested: &[],
    exceptions: &[refused(&["medium"], IsNot(&["Memory"]), "the media are disk, which is the default, and Memory")],
};

static HOST_PATH: Section = Section {
    exceptions: &[refused(
        &["path"],
        Unless("absolute", |path| path.text().starts_with('/')),
        "it would start from the node's root, not from the manifest; write the whole path",
    )
    .in_manifests()],
    ..whole("HostPathVolumeSource", &["type"], &[])
};
static CONFIG_MAP: Section = whole("ConfigMapVolumeSource", &["defaultMode", "name", "optional"], &[("items", &ITEM)]);
static SECRET: Section = whole("SecretVolumeSource", &["defaultMode", "optional", "secretName"], &[("items", &ITEM)]);
static ITEM: Section = whole("KeyToPath", &["key", "mode", "path"], &[]);
static DOWNWARD: Section = whole("DownwardAPIVolumeSource", &["defaultMode"], &[("items", &DOWNWARD_FILE)]);
static DOWNWARD_FILE: Section = whole(
    "DownwardAPIVolumeFile",
    &["mode", "path"],
    &[("fieldRef", &POD_FIELD), ("resourceFieldRef", &RESOURCE_FIELD)],
);
static PROJECTED: Section = whole("ProjectedVolumeSource", &["defaultMode"], &[("sources", &PROJECTION)]);

static PROJECTION: Section = Section {
    name: "VolumeProjection",
    carried_out: &[],
    nested: &[("configMap", &OBJECT_PROJECTION), ("secret", &OBJECT_PROJECTION), ("downwardAPI", &DOWNWARD_PROJECTION)],
    exceptions: &[
        refused(&["serviceAccountToken"], Set, "only an API server can supply it").in_manifests(),
        refused(&["clusterTrustBundle", "podCertificate"], Set, "Kubernetes 1.34 also has it turned off"),
    ],
};

static OBJECT_PROJECTION: Section = whole("ObjectProjection", &["name", "optional"], &[("items", &ITEM)]);
static DOWNWARD_PROJECTION: Section = whole("DownwardAPIProjection", &[], &[("items", &DOWNWARD_FILE)]);

static POD_SECURITY: Section = Section {
    name: "PodSecurityContext",
    carried_out: &["fsGroup", "fsGroupChangePolicy", "runAsGroup", "runAsNonRoot", "runAsUser", "supplementalGroups"],
    nested: &[("sysctls", &PAIR), ("seccompProfile", &PROFILE), ("appArmorProfile", &PROFILE)],
    exceptions: &[
        refused(
            &["supplementalGroupsPolicy"],
            Is("Strict"),
            "the runtimes always add the groups that the image gives the user",
        ),
        refused(&["seLinuxOptions"], NotEmpty, "mesolet sets no SELinux labels"),
        warned(&["seLinuxChangePolicy"], Set, "mesolet sets no SELinux labels"),
        warned(&["windowsOptions"], NotEmpty, LINUX_ONLY),
    ],
};

static DNS: Section = whole("PodDNSConfig", &["nameservers", "searches"], &[("options", &PAIR)]);
static HOST_ALIAS: Section = whole("HostAlias", &["hostnames", "ip"], &[]);
static REFERENCE: Section = whole("LocalObjectReference", &["name"], &[]);

static OS: Section = Section {
    name: "PodOS",
    carried_out: &[],
    nested: &[],
    exceptions: &[refused(&["name"], IsNot(&["linux"]), LINUX_ONLY)],
};

static AFFINITY: Section = whole(
    "Affinity",
    &[],
    &[("nodeAffinity", &NODE_AFFINITY), ("podAffinity", &POD_AFFINITY), ("podAntiAffinity", &POD_AFFINITY)],
);

static NODE_AFFINITY: Section =
    whole("NodeAffinity", &[], &[(REQUIRED, &NODE_SELECTOR), (PREFERRED, &PREFERRED_NODES)]);
static PREFERRED_NODES: Section = whole("PreferredSchedulingTerm", &["weight"], &[("preference", &NODE_TERM)]);
static NODE_SELECTOR: Section = whole("NodeSelector", &[], &[("nodeSelectorTerms", &NODE_TERM)]);
static NODE_TERM: Section =
    whole("NodeSelectorTerm", &[], &[("matchExpressions", &REQUIREMENT), ("matchFields", &REQUIREMENT)]);
static REQUIREMENT: Section = whole("SelectorRequirement", &["key", "operator", "values"], &[]);
static POD_AFFINITY: Section = whole("PodAffinity", &[], &[(REQUIRED, &POD_TERM), (PREFERRED, &PREFERRED_PODS)]);
static PREFERRED_PODS: Section = whole("WeightedPodAffinityTerm", &["weight"], &[("podAffinityTerm", &POD_TERM)]);
static POD_TERM: Section = whole(
    "PodAffinityTerm",
    &["matchLabelKeys", "mismatchLabelKeys", "namespaces", "topologyKey"],
    &[("labelSelector", &SELECTOR), ("namespaceSelector", &SELECTOR)],
);
static SELECTOR: Section = whole("LabelSelector", &["matchLabels"], &[("matchExpressions", &REQUIREMENT)]);
static SPREAD: Section = whole(
    "TopologySpreadConstraint",
    &[
        "matchLabelKeys",
        "maxSkew",
        "minDomains",
        "nodeAffinityPolicy",
        "nodeTaintsPolicy",
        "topologyKey",
        "whenUnsatisfiable",
    ],
    &[("labelSelector", &SELECTOR)],
);
static TOLERATION: Section = whole("Toleration", &["effect", "key", "operator", "tolerationSeconds", "value"], &[]);
