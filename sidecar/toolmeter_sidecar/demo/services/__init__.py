"""The demo's services."""

from toolmeter_sidecar.demo.services.billing import BILLING, TRIAGE
from toolmeter_sidecar.demo.services.devops import DEVOPS
from toolmeter_sidecar.demo.services.research import RESEARCH
from toolmeter_sidecar.demo.services.support import SUPPORT

AGENTS = (SUPPORT, RESEARCH, DEVOPS, BILLING, TRIAGE)
