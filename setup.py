import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name="rawdet",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "rawdet/__init__.py").read_text())[0],
    description="Object detection straight from camera RAW files, as a Detectron2 extension",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.13",  # Detectron2 has no build for a later one
    packages=[*find_packages(include=["rawdet", "rawdet.*"]), "rawdet.configs"],
    package_dir={"rawdet.configs": "configs"},
    package_data={
        "rawdet": ["py.typed"],
        "rawdet.frontends.adaptive": ["*.onnx", "*.safetensors"],
        "rawdet.configs": ["*.yaml"],
    },
    # Detectron2 is not on PyPI, and brings torch, fvcore and pycocotools with it. An exported
    # detector runs without any of them.
    install_requires=[
        "filelock",
        "isal",
        "matplotlib>=3.7",
        "numpy",
        "opencv-python-headless",
        "pillow",
        "pyyaml",
        "rawpy>=0.26",
        "safetensors>=0.8",
        "tifffile",
        "tqdm",
        "trackforge>=0.4",
        "xxhash",
    ],
    extras_require={
        "hub": ["huggingface_hub", "timm", "torch>=2.6", "torchvision", "transformers>=5.27"],
        "runtime": ["onnxruntime>=1.21"],
        "openvino": ["onnxruntime>=1.21", "openvino"],
        "export": ["onnx", "onnxruntime>=1.21", "openvino"],
        "ros": ["rosbags>=0.11"],
        "ray": ["ray[data]>=2.61"],
        "dev": [
            "build",
            "griffelib",
            "hypothesis",
            "import-linter",
            "mypy",
            "pycocotools",
            "pytest",
            "pytest-xdist",
            "rosbags",
            "ruff",
            "scipy",
            "supervision",
            "uv",
            "rich",  # for trackers, which the lock file adds
        ],
    },
    entry_points={"console_scripts": ["rawdet = rawdet.cli:main"]},
)
