/// The whole public API.
#ifndef EPFLOW_EPFLOW_H
#define EPFLOW_EPFLOW_H

#include <epflow/backward.h>
#include <epflow/balancer.h>
#include <epflow/bootstrap.h>
#include <epflow/convert.h>
#include <epflow/copier.h>
#include <epflow/core.h>
#include <epflow/exchange.h>
#include <epflow/experts.h>
#include <epflow/gate.h>
#include <epflow/group.h>
#include <epflow/handle.h>
#include <epflow/layer.h>
#include <epflow/planner.h>
#include <epflow/rebalancer.h>
#include <epflow/recovery.h>

#endif
