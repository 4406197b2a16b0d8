"""A miniature of mcp-gateway-registry: only the names and lines that scripts/adopt-registry looks for.

Usage: generate.py CATALOG. It prints the nginx locations for a catalog in JSON:

    {"servers": [{"path", "url", "egress_auth_mode"}], "virtual": [{"id", "tool_mappings", ...}]}
"""

import json
import sys

from registry.core.nginx_service import Generator, VirtualServer

catalog = json.loads(sys.argv[1])
print(Generator(catalog["servers"], [VirtualServer(fields) for fields in catalog["virtual"]]).render())
