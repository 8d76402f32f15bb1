"""The WebSocket protocol of web-rwkv-axum."""
