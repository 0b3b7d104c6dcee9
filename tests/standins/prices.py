"""Invented prices in the three forms that SkyPilot's catalog has, and a server for them."""

import http.server
import threading

HEADER = "InstanceType,AcceleratorName,AcceleratorCount,Price,SpotPrice,GpuInfo\n"


def row(instance, name, count, price, spot="", size=None, label=""):
    info = f"\"{{'Gpus': [{{'Name': '{label}', 'MemoryInfo': {{'SizeInMiB': {size}}}}}]}}\""
    return f"{instance},{name},{count},{price},{spot},{info if size else ''}\n"


CLOUDS = {
    # Sizes are in gigabytes.
    "runpod": row("1x_A100", "A100-80GB", 1.0, 1.5, 0.7, 80, "A100 PCIe")
    + row("1x_RTX4090", "RTX4090", 1.0, 0.6, 0.3, 24)
    + row("1x_MI300X", "MI300X", 1.0, 2, 1, 192)
    + row("cpu", "", "", 0.1),
    # Sizes are of all the cards, and a spot price of 0 is none.
    "vast": row("1x-RTX_4090", "RTX4090", 1, 0.4, 0, 24564)
    + row("1x-RTX_4090", "RTX4090", 1, 0.1, 0, 49140)
    + row("2x-A100_SXM4", "A100", 2, 1.4, 0, 81920)
    + row("1x-A100_SXM4", "A100", 1, 1.1, 0, 81920)
    + row("1x-H100_NVL", "H100", 1, 1.9, 0, 95830),
    "lambda": row("gpu_8x_a100", "A100", 8.0, 16, "", 40960)
    + row("gpu_1x_h100_pcie", "H100", 1.0, 3, "", 81920)
    + row("gpu_1x_h100_sxm5", "H100", 1.0, "nan", "", 81920),
}


class Catalog(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages = {f"/{cloud}/vms.csv": HEADER + rows for cloud, rows in CLOUDS.items()}
        self.asked, self.url = [], f"http://127.0.0.1:{self.server_port}/"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        page = self.server.pages.get(self.path)
        self.send_response(200 if page else 404)
        self.end_headers()
        self.wfile.write((page or "").encode())

    def log_message(self, *_):
        pass
