"""What users hand in: conversion to arrays, and checks of their shapes and values."""
