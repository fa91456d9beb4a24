//! The tests that cannot run on the local host, with or without Sublet. All are new since 1.34.

const WRONG_STATUS: &str =
    "the nodes have no cgroups, and without them the kubelet reports other resources than a pod's";

/// A test's full name up to its trailing tags, and the reason.
const TESTS: [(&str, &str); 4] = [
    (
        "[sig-node] Pod InPlace Resize Container burstable pods - extended 6 containers - various operations performed \
         (including adding limits and requests)",
        WRONG_STATUS,
    ),
    ("[sig-node] Pod InPlace Resize Container burstable pods - extended resize with equivalents", WRONG_STATUS),
    (
        "[sig-node] Pod InPlace Resize Container resize pod via the replace endpoint",
        "the nodes have no cgroups, and without them the kubelet panics when it resizes memory",
    ),
    (
        "[sig-node] ImageVolume should succeed with pod and pull policy of Always",
        "image volumes need containerd 2, which no longer runs without cgroups",
    ),
];

/// Why the test of this full name cannot run here.
pub fn reason(name: &str) -> Option<&'static str> {
    let is_named = |test: &str| name.strip_prefix(test).is_some_and(|tags| tags.starts_with(" ["));
    TESTS.into_iter().find_map(|(test, reason)| is_named(test).then_some(reason))
}
