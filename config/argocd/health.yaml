# Teaches Argo CD the health of a VirtualCluster. It is a patch for Argo CD's own ConfigMap:
#   kubectl -n argocd patch configmap argocd-cm --type=merge --patch-file=config/argocd/health.yaml
data:
  resource.customizations.health.sublet.dev_VirtualCluster: |
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "The operator has not seen this spec yet"}
    end
    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local function health(verdict, condition)
      return {status = verdict, message = (condition.reason or "") .. ": " .. (condition.message or "")}
    end

    local ready = conditions.Ready or {}
    if conditions.Stalled ~= nil and conditions.Stalled.status == "True" then
      return health("Degraded", conditions.Stalled)
    elseif ready.reason == "Paused" then
      return health("Suspended", ready)
    elseif ready.status ~= "True" then
      return health("Progressing", ready)
    elseif ready.reason == "Asleep" then
      -- A request wakes it, so it must not hold up a sync.
      return health("Healthy", ready)
    end
    -- These do not count against Ready. The first attempts to apply may fail, while a CRD comes into service.
    local passing = {AddressPending = true, BootstrapPending = true, ApplyFailed = true, ChartInstalling = true}
    for _, kind in ipairs({"Exposed", "ArgoCDRegistered", "Bootstrapped"}) do
      local condition = conditions[kind]
      if condition ~= nil and condition.status ~= "True" then
        return health(passing[condition.reason] and "Progressing" or "Degraded", condition)
      end
    end
    return {status = "Healthy", message = "Ready"}
